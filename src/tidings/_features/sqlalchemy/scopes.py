"""The clean-up of the session that a call has left in a `scoped_session` or an `async_scoped_session`.

A web application does that in a tear-down hook. Without it the session would keep its connection and its locks until
the garbage collector came by, or for ever if the registry holds its task.
"""

import asyncio
import gc
import logging
import sys
import threading
from collections.abc import Iterator
from typing import Any
from weakref import ref

from sqlalchemy.orm import scoped_session
from sqlalchemy.util import ThreadLocalRegistry

from tidings.extend import Throttle

log = logging.getLogger("tidings")

_CLOSE_TIMEOUT = 10.0  # The call may have timed out because its database has gone silent.


def look() -> list[Any]:
    """The scoped sessions that there are now. It is asked as a subscription starts, so it may always search."""
    return _registries.current(throttled=False)


def end_thread() -> None:
    """Call this on the thread of a plain def that has ended."""
    for scoped in _registries.current():
        if isinstance(scoped, scoped_session) and _has_session(scoped, threading.current_thread()):
            try:
                scoped.remove()
            except Exception as error:
                _give_up(scoped, error)


async def end_task() -> None:
    """Call this in the task of a call that has ended. A session of the event loop's thread is shared, and stays."""
    for scoped in _registries.current():
        if _has_session(scoped, asyncio.current_task()):
            try:
                if (removing := scoped.remove()) is not None:
                    async with asyncio.timeout(_CLOSE_TIMEOUT):
                        await removing
            except Exception as error:
                _give_up(scoped, error)


def _has_session(scoped: Any, owner: object) -> bool:
    """Whether it has a session that belongs to this task or thread alone."""
    on_thread = isinstance(owner, threading.Thread)
    registry = getattr(scoped.registry, "original", scoped.registry)  # A Database wraps that of its `sessions=`.
    if isinstance(registry, ThreadLocalRegistry):
        return on_thread and registry.has()
    try:
        scope = registry.scopefunc()
    except Exception:  # Such as Flask's, outside an application context.
        return False
    ours = scope is owner or (type(scope) is int and scope in (id(owner), on_thread and threading.get_ident()))
    return bool(ours and registry.has())


def _give_up(scoped: Any, error: Exception) -> None:
    scoped.registry.clear()
    log.warning("cannot close the scoped session that a handler left: %r", error)


class _Registries:
    """The program's scoped sessions. SQLAlchemy keeps no list of them, so they are found through the collector."""

    def __init__(self) -> None:
        self._found: list[ref[Any]] = []
        self._others = 0  # References to their classes, other than from those that were found.
        self._searches = Throttle(20, period=60)  # For a program that makes one for each call.
        self._lock = threading.Lock()

    def current(self, *, throttled: bool = True) -> list[Any]:
        with self._lock:  # Another thread's look holds references to the classes, which would be counted.
            return self._look(throttled)

    def _look(self, throttled: bool) -> list[Any]:
        found = [scoped for each in self._found if (scoped := each()) is not None]
        kinds = list(_kinds())
        # Each instance refers to its class, so the heap is searched only when there may be a new one.
        if _references(kinds) - len(found) != self._others and (not throttled or self._searches.allows()):
            found = [each for each in gc.get_referrers(*kinds) if type(each) in kinds and hasattr(each, "registry")]
            self._found, self._others = [ref(each) for each in found], _references(kinds) - len(found)
        return found


def _kinds() -> Iterator[type]:
    # Importing SQLAlchemy's asyncio needs greenlet, which a program without it may lack.
    asynchronous = getattr(sys.modules.get("sqlalchemy.ext.asyncio"), "async_scoped_session", None)
    for kind in filter(None, (scoped_session, asynchronous)):
        yield kind
        yield from kind.__subclasses__()


def _references(kinds: list[type]) -> int:
    return sum(map(sys.getrefcount, kinds))


_registries = _Registries()
