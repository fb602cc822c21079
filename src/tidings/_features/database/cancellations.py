"""The checks that find out whether a delayed event was cancelled while it waited in the outbox."""

import asyncio
import math
from collections.abc import Collection, Sequence
from contextlib import aclosing, suppress
from functools import partial
from typing import NamedTuple

from tidings._features.database.ordering_keys import cancellation_key, series_in
from tidings._features.database.sql import Sql
from tidings._features.database.stager import BODY
from tidings._features.database.store import DatabaseError, Store
from tidings._features.database.tables import read_identity
from tidings.extend import (
    Client,
    FormatError,
    NotFound,
    TempIndex,
    Worker,
    delay_records,
    sequence,
)

# By how much a publisher's clock may be ahead of the engine's.
_SKEW = 300.0
# A delay that is due later than this is left to meet its cancellation in the engine, which spares a scan of the outbox.
_SOON = 600.0
_LOOKUP_TIMEOUT = 5.0
# The `staged` of a row that an operator wants sent, though it is older than the cancellations.
_SEND_ANYWAY = 0

# An id's latest cancellation from each outbox, and from outside any, catches all that its earlier ones do.
_SCHEMA = """
CREATE TABLE cancellations (key BLOB, series TEXT, number INTEGER, made REAL, PRIMARY KEY (key, series)) WITHOUT ROWID;
"""
_ADD = """INSERT INTO cancellations VALUES (?, ?, ?, ?)
          ON CONFLICT (key, series) DO UPDATE
          SET number = max(number, excluded.number), made = max(made, excluded.made)"""


class StagedDelay(NamedTuple):
    """A delayed event that waits in the outbox."""

    topic: str
    id: str
    made: float
    due: float
    version: sequence.Version


class Verdicts(NamedTuple):
    """The rows of delays that must not be sent."""

    cancelled: set[int]
    doubtful: dict[int, str]  # Their cancellations may have expired. Each has the reason to give.


class CancellationCheck:
    """A relay's check of the delays that it is about to send.

    It keeps an index of `tidings.cancellations` that reaches back to the oldest of them, and no further.
    """

    def __init__(self, client: Client, store: Store, harness: str) -> None:
        self._client = client
        self._store = store
        self._harness = harness
        self._index: TempIndex | None = None
        self._since = math.inf
        self._read_to = 0

    async def judge(self, delays: Sequence[StagedDelay]) -> Verdicts:
        """A cancellation catches them whether it is in the engine, or behind them in the outbox."""
        clock = self._client.clock
        behind = await self._behind([it for it in delays if it.due < clock.now() + _SOON])
        reach = -math.inf
        with suppress(NotFound):  # Nobody has cancelled anything yet.
            await self._read(min(delay.made for delay in delays) - _SKEW)
            [spec] = await self._client.ensure(delay_records.CANCELLATIONS)
            if spec.retention and not self._harness:  # A harness has an engine and a clock of its own.
                reach = clock.now() - spec.retention + 2 * _SKEW
        old = [it for it in delays if it.made < reach]
        behind |= await self._behind(old)  # Their cancellations may be held back behind them.
        cancelled = {
            delay.version.number
            for delay in delays
            if any(it.follows(delay.made, delay.version) for it in behind.get((delay.topic, delay.id), ()))
            or self._is_cancelled_in_engine(delay)
        }
        rows = [it.version.number for it in old if it.version.number not in cancelled]
        return Verdicts(cancelled, await self._store.run(partial(_doubts, rows=rows), "read") if rows else {})

    def close(self) -> None:
        if self._index:
            self._index.close()

    async def _behind(self, delays: Sequence[StagedDelay]) -> dict[tuple[str, str], list[delay_records.Cancellation]]:
        names = {(delay.topic, delay.id) for delay in delays}
        query = partial(_staged_cancellations, names=names, harness=self._harness)
        return await self._store.run(query, "read") if names else {}

    def _is_cancelled_in_engine(self, delay: StagedDelay) -> bool:
        if self._index is None:
            return False
        statement = "SELECT series, number, made FROM cancellations WHERE key = ?"
        return any(
            delay_records.Cancellation(None, made, sequence.Version(series, number) if series else None).follows(
                delay.made, delay.version
            )
            for series, number, made in self._index.rows(statement, delay_records.id_prefix(delay.topic, delay.id))
        )

    async def _read(self, since: float) -> None:
        ends = await self._client.locate(delay_records.CANCELLATIONS.name, "end")
        index = self._index = self._index or TempIndex(_SCHEMA)
        goes_back = since < self._since or ends[0] < self._read_to
        if goes_back or since > self._since + 3 * _SKEW:
            since -= _SKEW  # So that a row which is a little older than these does not start it over.
            [first, *_] = await self._client.locate(delay_records.CANCELLATIONS.name, since)
            index.change("DELETE FROM cancellations WHERE made < ?", [(since,)])
            self._since, self._read_to = since, first if goes_back else max(first, self._read_to)
        async with aclosing(self._client.scan(delay_records.CANCELLATIONS.name, {0: self._read_to}, ends)) as batches:
            async for batch in batches:
                found = [
                    (record.key, delay_records.CANCELLATION.decode(record.value))
                    for record in batch.records
                    if record.value
                ]
                index.change(_ADD, [(key, *(it.version or ("", 0)), it.made) for key, it in found])
                self._read_to = batch.next


class StagedCancellations:
    """A lookup of one outbox's cancellations, for this worker's releasers. They go on without it if it is away."""

    def __init__(self, worker: Worker, store: Store, harness: str) -> None:
        self._worker = worker
        self._store = store
        self._harness = harness
        self._overdue: set[asyncio.Event] = set()

    async def __call__(self, topic: str, ids: Collection[str]) -> dict[str, list[delay_records.Cancellation]]:
        found: dict[str, list[delay_records.Cancellation]] = {}
        done = asyncio.Event()

        async def look() -> None:
            query = partial(_staged_cancellations, names=[(topic, id) for id in ids], harness=self._harness)
            with suppress(DatabaseError):
                found.update({id: each for (_, id), each in (await self._store.run(query, "read")).items()})
            done.set()
            self._overdue.discard(done)

        if not self._overdue:
            self._worker.spawn(look, cancel=False)  # So that it is not cancelled in the middle of a statement.
            with suppress(TimeoutError):
                await asyncio.wait_for(done.wait(), _LOOKUP_TIMEOUT)
            if not done.is_set():
                self._overdue.add(done)
        return found


def _doubts(sql: Sql, rows: Sequence[int]) -> dict[int, str]:
    """Why each of these old delays is held back, unless an operator has said to send it."""
    approved = f"SELECT id FROM tidings_outbox WHERE staged = {_SEND_ANYWAY} AND id IN"
    return {
        row: (
            "this delayed event has waited for longer than cancellations are kept, so it may have been cancelled. To "
            f"send it, run `UPDATE tidings_outbox SET staged = {_SEND_ANYWAY} WHERE id = {row}`. To give it up, run "
            f"`DELETE FROM tidings_outbox WHERE id = {row}`"
        )
        for row in set(rows) - {id for (id,) in sql.query_in(approved, rows)}
    }


def _staged_cancellations(
    sql: Sql, names: Collection[tuple[str, str]], harness: str
) -> dict[tuple[str, str], list[delay_records.Cancellation]]:
    """Those that wait in the outbox, by topic and id."""
    ordering_keys = {cancellation_key(topic, id, harness): (topic, id) for topic, id in names}
    rows = sql.query_in("SELECT id, lane, body FROM tidings_outbox WHERE lane IN", list(ordering_keys))
    found: dict[tuple[str, str], list[delay_records.Cancellation]] = {}
    if rows and (identity := read_identity(sql)):
        for id, ordering_key, stored in rows:
            with suppress(FormatError):  # The relay refuses such a row, and says why.
                made = delay_records.time_of(BODY.decode(bytes(stored)).attributes)
                version = sequence.Version(series_in(harness, identity.series), id)
                found.setdefault(ordering_keys[ordering_key], []).append(
                    delay_records.Cancellation.made_at(made, version)
                )
    return found
