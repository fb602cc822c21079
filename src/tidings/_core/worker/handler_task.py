"""The task in which a subscription's handler is called, with its time-out and its thread."""

import asyncio
import contextvars
import inspect
import logging
import math
import os
import time
import types
from collections.abc import Awaitable, Callable, Collection, Generator, Sequence
from functools import partial
from typing import Any

from tidings._base.model.causes import Cause, FailedBatches
from tidings._base.model.log import Record
from tidings._base.model.message import Message, causing, handling, handling_for, handling_together
from tidings._base.model.packing import stored_form
from tidings._base.model.signatures import message_last
from tidings._base.model.subscription import Subscription
from tidings._base.runtime.forks import end_child, in_call
from tidings._base.runtime.leftovers import TaskWatch
from tidings._base.runtime.throttle import Throttle
from tidings._core.scheduler.partition import KeyQueue, Partition
from tidings._core.worker.hooks import hooked
from tidings._core.worker.hosts import Hosts
from tidings._core.worker.threads import ThreadJob, ThreadPool, Withdrawn

log = logging.getLogger("tidings.worker")

_BLOCKING = 1.0
_HUNG_AFTER = 1.0  # Past its time-out. A cancelled call may take a moment to clean up.
_FINISHED: Any = object()

# From an offset of a partition that has been replayed, to that event's `Message.reapply`.
Reapply = Callable[[Partition, int], int]


class SharedCallState:
    """The state that one subscription's tasks share: the handler, its threads, and one timer for all time-outs."""

    def __init__(
        self,
        subscription: Subscription,
        may_start: Callable[[float], bool],
        reapply: Reapply,
        changed: Callable[[], None],
    ) -> None:
        self.subscription = subscription
        self.may_start = may_start
        self.reapply = reapply
        self.hosts = Hosts()
        self.bare_handler = message_last(subscription.handler, subscription.batching is not None)
        if subscription.is_async and not _starts_when_awaited(self.bare_handler):
            self.bare_handler = partial(_await_call, self.bare_handler)
        self.handler = self.hosts.wrap(self.bare_handler, subscription.is_async)
        self.failed_batches = FailedBatches() if subscription.batching else None
        # Whether a call that has waited leaves work to do, even if it has succeeded and its task is clean.
        self.needs_ending = bool(self.failed_batches) or (subscription.is_async and self.hosts.has_sessions)
        self.threads = ThreadPool(subscription)
        self.counters = subscription.counters
        self.context = contextvars.copy_context()
        self.context.run(handling_for.set, subscription.name)
        self.context.run(in_call.set, True)
        self.process = os.getpid()
        self.tasks: set[HandlerTask] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._changed = changed
        self._warnings = Throttle(1, period=60)

    def watch(self, task: "HandlerTask", started: float) -> None:
        task.deadline = started + self.subscription.timeout
        if self._timer is None:
            self._sweep_at(task.deadline)

    def blocked(self, seconds: float) -> None:
        if self._warnings.allows():
            log.warning(
                "%s: the handler %s blocked the event loop for %.1f s; await what is slow, or make it a plain def",
                self.subscription.name,
                self.subscription.handler_name,
                seconds,
            )

    def close(self) -> None:
        self.threads.close()
        self.hosts.close()
        if self._timer:
            self._timer.cancel()

    def _sweep_at(self, deadline: float) -> None:
        if deadline < math.inf:
            self._timer = asyncio.get_running_loop().call_later(max(0.001, deadline - time.monotonic()), self._sweep)

    def _sweep(self) -> None:
        self._timer, now = None, time.monotonic()
        for task in self.tasks:
            if task.deadline <= now:
                task.time_out()
                asyncio.get_running_loop().call_later(_HUNG_AFTER, self._note_if_hung, task, task.overdue_since)
        self._sweep_at(min((task.deadline for task in self.tasks), default=math.inf))

    def _note_if_hung(self, task: "HandlerTask", overdue_since: float) -> None:
        if task.overdue_since == overdue_since:
            for queue in task.own_queues():
                queue.partition.hangs(queue)
            self._changed()


class HandlerTask:
    """A task that runs one event after another, since a task and a timer for each would cost more than the rest.

    Each call gets a context of its own. After a call that fails or may have left something on the task, the task is
    `spent` and its task ends. So nothing passes from one event to the next.
    """

    def __init__(self, calls: SharedCallState) -> None:
        self.queue: KeyQueue | None = None
        self.queues: Sequence[KeyQueue] = ()  # While a batch runs: those of its events.
        self.since = 0.0
        self.deadline = math.inf
        self.waited = False  # The last call gave the event loop a turn.
        self.interrupted = False
        self.thread_until = 0.0  # While a thread runs the handler: when it times out.
        self.overdue_since = 0.0  # While a call goes on past its time-out.
        self.subscription = calls.subscription
        self.timed_out = False
        self.watch = TaskWatch()
        self.spent = False
        self.cause = Cause(calls.subscription.first_name.full, calls.failed_batches)
        self._calls = calls
        self._context = calls.context.copy()
        self._context.run(causing.set, self.cause)

    def own_queues(self) -> Sequence[KeyQueue]:
        """Those whose events are in the call under way."""
        assert self.queue
        return self.queues or [self.queue]

    def serves(self, partitions: Collection[Partition]) -> bool:
        return any(queue.partition in partitions for queue in self.own_queues())

    def call(self, record: Record, arguments: tuple[Any, ...], batch: Sequence[Record] = ()) -> Awaitable[None] | None:
        """Call the handler. Returns None if it has finished already, and otherwise the rest of the call.

        In a `batch`, `record` is the first, and no one event is the cause of what the handler does.
        """
        calls, queue, cause = self._calls, self.queue, self.cause
        assert queue
        context, cause.skipped = self._context.copy(), False
        if cause.started:
            cause.started = []
        if batch:
            context.run(handling_together.set, batch)
            cause.in_hand, cause.reapplied = batch, self._reapplied(batch)
        else:
            context.run(handling.set, record)
            cause.in_hand = record
            cause.reapplied = (calls.reapply(queue.partition, record.offset),) if queue.partition.notes.epoch else ()
        subscription = self.subscription
        handler = self._hooked(record) if subscription.hooks else calls.handler
        started = time.monotonic()
        if not subscription.is_async:
            return self._finish(partial(context.run, handler, *arguments), context, started)
        waiting_for = _FINISHED
        try:
            steps = handler(*arguments).__await__()
            waiting_for = context.run(next, steps, _FINISHED)
        except BaseException as error:
            return self._fail(error)
        finally:
            if (took := time.monotonic() - started) > _BLOCKING:
                calls.blocked(took)
            if (durations := calls.counters.durations) is not None and waiting_for is _FINISHED:
                if took <= durations.first_bound:  # What `add` would do, without the cost of calling it.
                    durations.counts[0] += 1
                    durations.total += took
                else:
                    durations.add(took)
        if waiting_for is not _FINISHED:
            return self._finish(self._drive(context, steps, waiting_for), context, started)
        if cause.failed or not self.watch.is_clean():
            return self._end(succeeded=True)
        cause.in_hand = None
        return None

    def time_out(self) -> None:
        self.deadline, self.timed_out, self.overdue_since = math.inf, True, time.monotonic()
        if self.thread_until:
            subscription = self._calls.subscription
            log.warning(
                "%s: %s has timed out, but a thread cannot be stopped; its key waits until it returns",
                subscription.name,
                subscription.handler_name,
            )
        else:
            self.watch.task.cancel()

    def interrupt(self) -> None:
        self.interrupted = True
        self.watch.task.cancel()

    def _reapplied(self, batch: Sequence[Record]) -> Sequence[int]:
        if not any(partition.notes.epoch for partition in {queue.partition for queue in self.queues}):
            return ()
        partitions = {id(record): queue.partition for queue in self.queues for record in queue.running}
        places = [(partitions[id(stored_form(record))], record.offset) for record in batch]
        return [it.notes.epoch and self._calls.reapply(it, offset) for it, offset in places]

    def _hooked(self, record: Record) -> Callable[..., Any]:
        subscription, queue = self.subscription, self.queue
        assert queue

        def verdict(error: BaseException | None) -> BaseException | None:
            if self.timed_out and (isinstance(error, asyncio.CancelledError) or not subscription.is_async):
                timeout = self._timeout_error()
                timeout.__cause__ = error
                return timeout
            return error

        place = subscription.topic.name, queue.partition.number
        reapply = next(iter(self.cause.reapplied), 0)
        message = Message.of(record, *place, queue.attempts + 1, queue.request is not None, reapply)
        calls = self._calls
        return calls.hosts.wrap(hooked(subscription, calls.bare_handler, message, verdict), subscription.is_async)

    async def _finish(self, rest: partial[Any] | Awaitable[None], context: contextvars.Context, started: float) -> None:
        """`rest` is a call for a thread to make, or what is left of a call on the event loop."""
        calls, withdrawn = self._calls, False
        calls.watch(self, started)
        self.timed_out, self.waited = False, True
        try:
            try:
                if isinstance(rest, partial):
                    job = calls.threads.submit(rest, self._may_leave_line)
                    self.thread_until = self.deadline
                    try:
                        await job.over
                    except BaseException:
                        if not calls.threads.abandon(job):
                            self.thread_until = 0.0
                        raise
                    self.thread_until = 0.0
                    if job.took is None:
                        withdrawn = True
                        raise Withdrawn
                    started = time.monotonic() - job.took
                    if self.timed_out or job.error is not None or job.result is not None:
                        await self._take_outcome(job, context)
                else:
                    del context  # What the call leaves there must go as it ends, before the task is checked.
                    await rest
            except asyncio.CancelledError as cancelled:
                if self.timed_out and not self.interrupted:
                    raise self._timeout_error() from cancelled
                raise
            finally:
                self.deadline, self.overdue_since = math.inf, 0.0
                if (durations := calls.counters.durations) is not None and not withdrawn:
                    durations.add(time.monotonic() - started)
        except BaseException as error:
            await self._fail(error)
        if calls.needs_ending or not self.watch.is_clean():
            await self._end(succeeded=True)
        self.cause.in_hand = None

    async def _fail(self, error: BaseException) -> None:
        if os.getpid() != self._calls.process and not isinstance(error, GeneratorExit):
            end_child(error)
        try:
            if not isinstance(error, Withdrawn | GeneratorExit | KeyboardInterrupt):
                await self._end(succeeded=False)
            raise error
        finally:
            del error  # Its traceback holds this frame.

    async def _end(self, succeeded: bool) -> None:
        self.cause.end(succeeded)
        if not self.thread_until:  # Or a thread that was left running is still making the call.
            self.cause.in_hand = None
        self.spent = not (succeeded and self.watch.is_clean())
        if self.spent or self._calls.hosts.has_sessions:
            await self._calls.hosts.end_task()

    @types.coroutine
    def _drive(self, context: contextvars.Context, steps: Generator[Any, Any, Any], waiting_for: Any) -> Generator[Any]:
        """What `await` does, with every step run in the call's context and timed."""
        step: Any
        while waiting_for is not _FINISHED:
            try:
                yield waiting_for  # A task sends no value, so `next` will do, which ends without a costly exception.
                step, argument = next, _FINISHED
            except BaseException as error:
                step, argument = _throw, error
            started = time.monotonic()
            try:
                waiting_for = context.run(step, steps, argument)
            finally:
                if (took := time.monotonic() - started) > _BLOCKING:
                    self._calls.blocked(took)

    def _may_leave_line(self) -> bool:
        """A thread asks this, perhaps after the call has been withdrawn."""
        queue = self.queue
        return queue is not None and self._calls.may_start(time.monotonic()) and not queue.partition.draining

    async def _take_outcome(self, job: ThreadJob, context: contextvars.Context) -> None:
        if self.timed_out:
            raise self._timeout_error() from job.error
        if job.error is not None:
            raise job.error
        if inspect.isawaitable(job.result):  # An async function behind a plain wrapper.
            steps = job.result.__await__()
            if (waiting_for := context.run(next, steps, _FINISHED)) is not _FINISHED:
                await self._drive(context, steps, waiting_for)

    def _timeout_error(self) -> TimeoutError:
        return TimeoutError(f"the handler took longer than {self._calls.subscription.timeout:g} s")


def _throw(steps: Generator[Any, Any, Any], error: BaseException) -> Any:
    try:
        return steps.throw(error)
    except StopIteration:
        return _FINISHED


def _starts_when_awaited(handler: Callable[..., Any]) -> bool:
    """A plain function may be marked as async, and what it does before it returns belongs in the call's context."""
    return bool(getattr(getattr(handler, "__code__", None), "co_flags", 0) & inspect.CO_COROUTINE)


async def _await_call(handler: Callable[..., Any], *arguments: object) -> None:
    await handler(*arguments)
