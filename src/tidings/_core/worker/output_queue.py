"""OutputQueue: the events that a consumer's handler has returned, on their way to the topic in its `to=`.

A call's outputs join the queue as it succeeds, and its key goes on at once. What makes that safe is the committer,
which holds each checkpoint back until all that was queued before it has been stored.

So an output that is refused holds everything up, and its key has gone on too far for its event to fail. If refusals
last, the outputs of that partition are dropped and it goes back to its last save, as after a crash. Its calls then
store their own outputs before they end, so that a refusal is the failure of one attempt.
"""

import asyncio
import copy
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import compress
from typing import Any

from tidings._base.errors import EngineError, PublishError, TidingsError
from tidings._base.model.causes import Cause
from tidings._base.model.log import OutgoingRecord, Record
from tidings._base.model.message import causing, handling, handling_together
from tidings._base.model.outputs import RecordMaker, followed_by
from tidings._base.model.retry import Unavailable
from tidings._base.model.signatures import message_last
from tidings._base.model.subscription import Subscription
from tidings._base.runtime.backoff import Backoff
from tidings._base.runtime.tasks import wait_for_event
from tidings._core.client.connection import Connection
from tidings._core.client.publisher import APPEND_BYTES, APPEND_RECORDS, weight
from tidings._core.scheduler.partition import Partition
from tidings._core.worker.behind_outputs import BehindOutputs
from tidings._core.worker.handler_task import HandlerTask
from tidings._core.worker.threads import Withdrawn
from tidings.engines.interface import Claim

_LEASE_POLL = 0.05
# A server may refuse a larger one for good, and in the queue that would stop every key.
_LARGEST_QUEUED = 32 * 1024
_MOST_APPENDS = 3  # With more than these in the queue, no call starts.
_MOST_REFUSALS = 9  # With the pauses between them, these take about five seconds.
_CAREFUL_FOR = 60.0  # After a refusal that lasted, since more are likely.

# The claim under which a call's event was read, or those of a batch. None stands for one that was gone already.
_Owner = Claim | None | frozenset[Claim | None]


class _Append:
    """Outputs that go to the engine together, each with its owner."""

    __slots__ = ("outputs", "owners", "refusals", "room")

    def __init__(self) -> None:
        self.outputs: list[OutgoingRecord] = []
        self.owners: list[_Owner] = []
        self.room = APPEND_BYTES  # Zero once it is under way.
        self.refusals = 0  # By an engine that answers.

    def keep(self, wanted: Sequence[bool]) -> None:
        self.outputs, self.owners = list(compress(self.outputs, wanted)), list(compress(self.owners, wanted))

    def drop_all_but(self, owned: set[Claim]) -> None:
        if not owned.issuperset(self.owners):
            self.keep([not owned.isdisjoint(it if isinstance(it, frozenset) else [it]) for it in self.owners])


def keeping_outputs(connection: Connection, subscription: Subscription) -> Subscription:
    """A copy whose handler leaves the records of its outputs with its call. So they are made inside the app's hooks."""
    if subscription.to is None or not subscription.queues_outputs:
        return subscription
    maker = RecordMaker(
        subscription.to, subscription.first_name.full, connection.source, connection.clock.stamp, connection.has_blobs
    )
    stamped = connection.stamped

    def keep(result: object, *arguments: object) -> None:
        call = causing.get()
        assert type(call) is Cause
        if (record := handling.get()) is None:
            call.outputs = maker.for_batch(result, handling_together.get(), call.reapplied)
        else:
            call.outputs = maker.for_event(result, record, call.reapplied[0] if call.reapplied else 0)
        for output in call.outputs:
            stamped(output)

    copied = copy.copy(subscription)
    copied.handler = followed_by(message_last(subscription.handler, subscription.batching is not None), keep)
    return copied


class OutputQueue:
    """One consumer's outputs, in the order of their calls' endings. `claims` is the committer's."""

    def __init__(
        self,
        connection: Connection,
        subscription: Subscription,
        claims: Mapping[Partition, Claim],
        leased: Callable[[float], bool],
        changed: Callable[[], None],
    ) -> None:
        assert subscription.to
        # No call may start. Were calls to wait instead, the pool would read on and on in search of other keys.
        self.holds_back = False
        self.is_refused = False  # The last try to store some has failed.
        self.go_back: Callable[[Iterable[Claim]], None] = lambda _: None  # It takes them out of `claims`, if it can.
        self._subscription = subscription
        self._connection = connection
        self._topic = subscription.to.topic
        self._claims = claims
        self._leased = leased
        self._changed = changed
        self._outage = Backoff(f"storing the outputs of {subscription.name!r} in {self._topic.name!r}")
        self._is_prepared = False
        self._needs_keys = False
        self._is_wary = subscription.at_most_once  # Some calls may have to store their own outputs.
        self._careful_until = 0.0  # All must, until then.
        self._appends: list[_Append] = []  # The first may be under way, and the last may be filling.
        self._done = 0  # The number of appends that have left the list.
        self._wanted = asyncio.Event()
        self._progress = asyncio.Event()
        self._appending = asyncio.Lock()

    def call(
        self, task: HandlerTask, record: Record, arguments: tuple[Any, ...], batch: Sequence[Record] = ()
    ) -> Awaitable[None] | None:
        """`task.call`, which also queues the outputs."""
        if not self._is_prepared:
            return self._prepare_and_call(task, record, arguments, batch)
        if task.cause.output_order is None:
            timeout = self._connection.setup.settings.timeout
            task.cause.output_order = BehindOutputs(self._topic.name, partial(self._let_publish, task), timeout)
        if rest := task.call(record, arguments, batch):
            return self._finish(task, rest)
        return self._take(task)

    async def stored(self) -> None:
        """Wait until all that is queued now has been stored, or dropped because its claims are gone."""
        await self._until_done(self.mark)

    @property
    def mark(self) -> int:
        """The end of what is queued now, for `reaches`."""
        return self._done + len(self._appends)

    async def reaches(self, mark: int, timeout: float) -> bool:
        """Like `stored`, for what was queued before the mark. Returns False if that takes too long."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._until_done(mark)
        return self._done >= mark

    async def append_ended(self) -> None:
        """Wait for the engine's answer to the append that is under way, if one is."""
        async with self._appending:
            pass

    async def keep_storing(self) -> None:
        while True:
            await wait_for_event(self._wanted)
            while self._appends:
                (append := self._appends[0]).room = 0
                while append.outputs:
                    await self._try_to_store(append)
                    if append.refusals >= _MOST_REFUSALS and append.outputs:
                        self._give_up(append)
                self.is_refused = False
                del self._appends[0]
                self._done += 1
                self._reconsider()
                self._progress.set()
                self._progress = asyncio.Event()

    async def _let_publish(self, task: HandlerTask, turn: asyncio.Lock) -> bool:
        """Returns False if the outputs ahead of the task's call may have been dropped."""
        mark, queues = self.mark, task.own_queues() if task.queue else ()
        async with turn:
            await self._until_done(mark)
        return all(queue.partition in self._claims for queue in queues)

    def _reconsider(self) -> None:
        if self.holds_back and len(self._appends) <= _MOST_APPENDS:
            self.holds_back = False
            self._changed()

    async def _prepare_and_call(self, task: HandlerTask, *call: Any) -> None:
        """A topic that refuses this app fails the attempt, as it would fail a publish, before the handler has run."""
        self.holds_back = True
        try:
            await self._connection.contracts.enrol(self._topic.codec)
            self._needs_keys = (await self._connection.prepare(self._topic)).compacted
        except EngineError as error:
            raise Unavailable(str(error)) from error
        finally:
            self._reconsider()
        self._is_prepared = task.waited = True
        if rest := self.call(task, *call):
            await rest

    async def _finish(self, task: HandlerTask, rest: Awaitable[None]) -> None:
        await rest
        if storing := self._take(task):
            await storing

    def _take(self, task: HandlerTask) -> Awaitable[None] | None:
        """Returns something to wait for if the outputs are not fit for the queue."""
        if not (outputs := task.cause.outputs):
            return None
        task.cause.outputs = ()
        for output in outputs:
            if len(output.value or b"") > _LARGEST_QUEUED or (output.key is None and self._needs_keys):
                return self._store_in_call(task, outputs)
        if self._is_wary and self._needs_care(task):
            return self._store_in_call(task, outputs)
        assert task.queue
        owner: _Owner = self._claims.get(task.queue.partition)
        if task.queues:
            owner = frozenset(self._claims.get(queue.partition) for queue in task.queues)
        appends = self._appends
        for output in outputs:
            size = weight(output)
            if not appends or size > (append := appends[-1]).room or len(append.outputs) == APPEND_RECORDS:
                appends.append(append := _Append())
                self.holds_back = len(appends) > _MOST_APPENDS
                self._wanted.set()
            append.room -= size
            append.outputs.append(output)
            append.owners.append(owner)
        return None

    def _needs_care(self, task: HandlerTask) -> bool:
        """Going back would not run an at-most-once event again, so its outputs are never queued."""
        if self._subscription.at_most_once or time.monotonic() < self._careful_until:
            return True
        return any(queue.offset < queue.partition.refused_below for queue in task.own_queues())

    async def _store_in_call(self, task: HandlerTask, outputs: Sequence[OutgoingRecord]) -> None:
        """So that a refusal fails this attempt and no other."""
        task.waited = True
        await self.stored()
        refusals_left = _MOST_REFUSALS if self._subscription.at_most_once else 1
        while True:
            spec = await self._outage.outlast(partial(self._connection.prepare, self._topic))
            if not any(queue.partition in self._claims for queue in task.own_queues()):
                raise Withdrawn  # The outputs ahead of these may have been dropped.
            try:
                await self._connection.append_many(spec, outputs)
                return
            except PublishError as error:
                refusals_left -= not self._is_sealed()
                if not refusals_left:
                    self._note_refusal(task)
                    raise
                await self._pause_for(outputs, error)

    def _note_refusal(self, task: HandlerTask) -> None:
        self._careful_until = time.monotonic() + _CAREFUL_FOR
        for queue in task.own_queues():
            queue.partition.refused_below = max(queue.partition.refused_below, queue.offset + 1)

    def _give_up(self, append: _Append) -> None:
        """A batch's outputs belong to several claims, so with batches all go back together."""
        self._is_wary, self._careful_until = True, time.monotonic() + _CAREFUL_FOR
        self.go_back([it for it in self._claims.values() if self._subscription.batching or it in append.owners])
        for each in self._appends:
            each.drop_all_but(set(self._claims.values()))

    async def _until_done(self, appends: int) -> None:
        while self._done < appends:
            await self._progress.wait()

    async def _try_to_store(self, append: _Append) -> None:
        """Takes out those that are stored, and those whose claims are gone, which the next owner makes again."""
        try:
            spec = await self._connection.prepare(self._topic)
        except TidingsError as error:
            spec, self.is_refused = None, True
            append.refusals += not isinstance(error, EngineError)
            await self._outage.pause(error)
        append.drop_all_but(set(self._claims.values()))
        if spec is None or not append.outputs:
            return
        if not self._leased(time.monotonic()):
            await asyncio.sleep(_LEASE_POLL)
            return
        async with self._appending:
            results = await self._connection.submit([(spec, output) for output in append.outputs])
        append.keep([isinstance(result, PublishError) for result in results])
        if not append.outputs:
            self._outage.end()
            return
        self.is_refused = True
        append.refusals += not self._is_sealed()
        await self._pause_for(append.outputs, next(it for it in results if isinstance(it, PublishError)))

    def _is_sealed(self) -> bool:
        """Whether the topic is being moved or repartitioned, which is no fault of an output."""
        return self._connection.seals.refusal(self._topic.name) is not None

    async def _pause_for(self, refused: Sequence[OutgoingRecord], error: PublishError) -> None:
        self._connection.forget(self._topic.name)
        for output in refused:
            output.partition = -1  # The topic may be made again with another number of them.
        await self._outage.pause(error)
