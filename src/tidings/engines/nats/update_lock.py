"""The lock by which processes take turns to update a stream.

A server that gets two updates at once may subscribe twice to the subjects that they add. It then stores each message
on those twice, until it restarts. An update also carries the whole configuration, so a stale one would undo another.
"""

import asyncio
import hashlib
import random
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from tidings._base.errors import EngineError
from tidings.engines.leases import LeaseStore, Swap

_SPACE = "updates"
_ABANDONED_AFTER = 3.0
_LONGEST_PAUSE = 0.05


@asynccontextmanager
async def update_lock(store: LeaseStore, topic: str) -> AsyncIterator[None]:
    key = hashlib.sha256(topic.encode()).hexdigest()
    revision = await _acquire(store, key)
    try:
        yield
    finally:
        with suppress(EngineError):  # The next to want it takes it over.
            await store.swap(_SPACE, [Swap(key, None, revision)])


async def _acquire(store: LeaseStore, key: str) -> int:
    """Wait until it is free, or has had the same holder for so long that this one must have died."""
    holder, since = None, time.monotonic()
    while True:
        if holder is None or time.monotonic() - since > _ABANDONED_AFTER:
            [revision] = await store.swap(_SPACE, [Swap(key, b"", holder)])
            if revision is not None:
                return revision
        await asyncio.sleep(random.uniform(0, _LONGEST_PAUSE))
        entry = (await store.entries(_SPACE)).get(key)
        if (found := entry.revision if entry else None) != holder:
            holder, since = found, time.monotonic()
