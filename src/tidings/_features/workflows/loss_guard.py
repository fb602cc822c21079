"""LossGuard: the membership that has a workflow's subscription go back when the engine has lost some of its history.

An event that was settled may still be in its topic, though what it did to its run is lost. A worker that was stopped
finds its progress restored too. One that ran on would never see the event again, so it remembers its saves, each with
how far the history reached by then. Going back a little too far does no harm, since a run knows a repeat.
"""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from math import inf

from msgspec.structs import replace

from tidings._features.workflows.save_log import Save, SaveLog
from tidings._features.workflows.store import WorkflowStore
from tidings.extend import (
    Backoff,
    Batch,
    Claim,
    ClaimChange,
    GuardedMembership,
    Mark,
    Membership,
    NotFound,
    RegisteredSubscription,
    SavedProgress,
    Tasks,
)

log = logging.getLogger("tidings.workflows")


class LossGuard(GuardedMembership):
    """The membership of one of a workflow's subscriptions. After a loss it saves older progress, and is spent."""

    def __init__(self, store: WorkflowStore, registered: RegisteredSubscription, inner: Membership) -> None:
        super().__init__()
        self._store = store
        self._registered = registered
        self._inner = inner
        self._logs: dict[Claim, SaveLog] = {}
        self._has_lost = False
        self._saving = asyncio.Lock()
        self._tasks = Tasks(store.client.fail)
        store.on_loss.add(self._note_loss)

    @property
    def deadline(self) -> float:  # type: ignore[override]
        return 0.0 if self._has_lost else self._inner.deadline

    async def next_change(self) -> ClaimChange:
        change = await self._inner.next_change()
        if change.kind == "granted":
            for claim in change.claims:
                self._take_up(claim)
        elif change.kind == "lost":
            self._forget(change.claims)
        return change

    async def save(self, progress: Mapping[Claim, SavedProgress]) -> list[Claim]:
        async with self._saving:
            if self._has_lost:
                return []
            reached, now = self._store.reached, self._store.client.clock.now()
            for claim in progress.keys() & self._logs.keys():
                self._logs[claim].add(Save(progress[claim], reached), now)
            return await self._inner.save(progress)

    async def release(self, claims: Sequence[Claim]) -> None:
        async with self._saving:
            self._forget(claims)
            await self._inner.release(claims)

    async def leave(self) -> None:
        await self._inner.leave()

    async def close(self) -> None:
        self._store.on_loss.discard(self._note_loss)
        self._forget(list(self._logs))
        await self._tasks.cancel()
        await self._inner.close()

    def screen(self, batch: Batch) -> None:
        """Every event is delivered."""

    async def is_busy(self) -> bool:
        return self._has_lost

    def _take_up(self, claim: Claim) -> None:
        name, now = (self._registered.name, claim.partition), self._store.client.clock.now()
        saves = self._store.save_logs.get(name)
        # A repartition, after which older offsets mean nothing, gives the worker a new `registered`.
        if not (saves and saves.registered is self._registered and saves.leads_to(claim.progress, now)):
            saves = self._store.save_logs[name] = SaveLog(self._registered)
        self._logs[claim] = saves
        saves.add(Save(claim.progress, inf), now)  # Another worker may have saved it.
        if saves.losses:
            self._note_loss()

    def _forget(self, claims: Sequence[Claim]) -> None:
        for claim in claims:
            if saves := self._logs.pop(claim, None):
                saves.end(self._store.client.clock.now())

    def _note_loss(self) -> None:
        if not self._has_lost:
            self._has_lost = True
            outage = Backoff(f"taking {self._registered.name!r} back to what its workflow's history still has")
            self._tasks.start(outage.outlast(self._go_back))

    async def _go_back(self) -> None:
        async with self._saving:
            if logs := {claim: it for claim, it in self._logs.items() if it.losses}:
                await self._save_older(logs)
        self.spent.set()

    async def _save_older(self, logs: Mapping[Claim, SaveLog]) -> None:
        """A claim that is lost meanwhile goes back when it is next granted."""
        client, registered = self._store.client, self._registered
        losses = {claim: len(it.losses) for claim, it in logs.items()}
        kept = min([await self._kept_of(read) for read in {read for it in logs.values() for read in it.losses}])
        stored = (await client.group(registered.name, registered.topic)).progress
        safe, older = {claim: it.safe(kept, client.clock.now()) for claim, it in logs.items()}, {}
        for claim, save in safe.items():
            # What was restored may be older than all that this worker remembers.
            choices = (
                registered.checkpoint(claim.partition, it) for it in (save.progress, stored.get(claim.partition))
            )
            older[claim] = replace(min(choices, key=lambda it: it.frontier), open=False).progress()
        log.warning("%s: the workflow's history has lost records, so its latest events run again", registered.name)
        for claim in safe.keys() - set(await self._inner.save(older)):
            logs[claim].went_back(safe[claim], losses[claim])

    async def _kept_of(self, read: Mark) -> int:
        """An offset below which the history is as it was."""
        client, history = self._store.client, self._store.history.name
        with suppress(NotFound):
            # One that was made again may begin above the mark, which then looks as if compaction had been at work.
            if (first := await client.record_at(history, 0, 0)) and first.offset < read.end:
                return (await client.find_rewinds(history, {0: read})).get(0, read.end)
        return 0
