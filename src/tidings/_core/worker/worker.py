"""Worker: one run of an app, which owns its subscriptions, elections, tasks and components."""

import asyncio
from abc import abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

from tidings._base.errors import EngineError
from tidings._base.model.log import Batch, TopicSpec
from tidings._base.model.subscription import Hook, Subscription
from tidings._base.runtime.backoff import Backoff
from tidings._base.runtime.component import Component, MetricSample, all_idle
from tidings._base.runtime.open_files import make_room_for_files
from tidings._base.runtime.tasks import Tasks, in_parts, wait_for_event
from tidings._core.catalogue.catalogue import REGISTRATIONS
from tidings._core.catalogue.first_names import first_name_of
from tidings._core.client.connection import Connection
from tidings._core.client.election import ELECTIONS, Election, Term
from tidings._core.worker import web_server
from tidings._core.worker.client import Client
from tidings._core.worker.consumer import Consumer
from tidings._core.worker.hold_store import join_group
from tidings._core.worker.isolation_lock import IsolationLock
from tidings._core.worker.output_queue import keeping_outputs
from tidings._core.worker.registration import RegisteredSubscription, register, register_again
from tidings._core.worker.resources import Resources
from tidings.engines.interface import Membership

C = TypeVar("C", bound=Component)

_AFTER_GRACE = 10.0
_FILES = 24  # For the engine's connections and threads, and for indexes that outgrow memory.


class GuardedMembership(Membership):
    """A membership that wraps the engine's, for a subscription whose progress depends on a second store."""

    def __init__(self) -> None:
        self.spent = asyncio.Event()  # Set it to have the worker leave the group and join again.

    @abstractmethod
    def screen(self, batch: Batch) -> None:
        """Take the events that must not be delivered out of a batch that was just read."""

    @abstractmethod
    async def is_busy(self) -> bool:
        """Whether it has work left that a `Harness` must wait for."""


class Precondition(NamedTuple):
    """Work that must be done each time before a subscription joins its group."""

    meet: Callable[[], Awaitable[None]]  # It is cancelled if the worker stops.
    is_busy: Callable[[], bool]  # False while it waits for a person.


class RunningCall(NamedTuple):
    """A call of a handler that is under way. Its times are those of `time.monotonic()`."""

    subscription: Subscription
    since: float
    overdue_since: float  # Zero until it has timed out.


Guard = Callable[[RegisteredSubscription, Membership], GuardedMembership]


class Worker(Component):
    """One run of an app. It owns everything that runs in the background, and stops it all together."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.client = connection.share(Client)
        self.loop = asyncio.get_running_loop()
        self.started = False  # Every extension and subscription has been set going.
        self.stopping = asyncio.Event()
        self.subscriptions: list[Subscription] = []
        self.resources = Resources()
        self.hooks: list[Hook] = []  # The app's, once their resources are there.
        self._isolation_lock = connection.share(IsolationLock)
        self._listeners: list[Callable[[Subscription], None]] = []
        self._preconditions: dict[str, Precondition] = {}  # By subscription, as are the guards.
        self._guards: dict[str, Guard] = {}
        self._components: list[Component] = []
        self._deliveries: list[_Delivery] = []
        self._closing = AsyncExitStack()
        self._elections: list[Election] = []
        self._tasks = Tasks(self.fail)
        self._cancellable = Tasks(self.fail)
        self._host: asyncio.Task[object] | None = None  # The task that has entered `running`, until it leaves.
        self._host_cancelled = False
        self._failure: BaseException | None = None

    # Background work

    def spawn(self, work: Callable[[], Awaitable[object]], *, cancel: bool = True) -> None:
        """Run work in a task that is cancelled when the worker stops. If it raises, the worker fails.

        With `cancel=False` it must return by itself once `stopping` is set, and has the grace period for that.
        """

        async def run() -> None:
            if not (cancel and self.stopping.is_set()):
                await work()

        (self._cancellable if cancel else self._tasks).start(run())

    def elect(
        self, name: str, lead: Callable[[Term], Awaitable[object]], *, cancel: bool = True, topic: TopicSpec = ELECTIONS
    ) -> Election:
        """Stand for leader under this name until the worker stops, and run `lead` for each term that it wins.

        `lead` is cancelled when its term is over, and the worker fails if it raises. With `cancel=False` it must
        return by itself once `term.over` is set. Exclusive subscriptions are elected under their own names, and none
        of those starts with an underscore.

        A leader that saves offsets names the `topic` that they point into, so that the engine can drop them if that
        loses records.
        """
        election = Election(self._connection, name, lead, topic, cancel)
        if not self.stopping.is_set():
            self._elections.append(election)
            self.spawn(election.run, cancel=False)
        return election

    def add(self, component: C) -> C:
        """Have this run own the component. It is closed once the worker has drained, the last to be added first."""
        self._components.append(component)
        self.on_close(component.close)
        return component

    def on_close(self, close: Callable[[], Awaitable[object]]) -> None:
        """Like `add`, for a clean-up that needs no class."""
        self._closing.push_async_callback(close)

    def fail(self, error: BaseException) -> None:
        """Stop the app, and have `app.running()` raise the error."""
        self._connection.fail(error)

    # Subscriptions

    async def subscribe(self, subscriptions: Sequence[Subscription]) -> None:
        """Start subscriptions that belong to this run alone."""
        if not subscriptions:
            return
        for each in subscriptions:  # A start that is looked up during a repartition would point anywhere afterwards.
            await self._connection.seals.wait_for_topic(each.topic.name)
        bound = [self.resources.bind_subscription(it) for it in subscriptions]
        elected: dict[str, list[_Delivery]] = {}  # Those that share a limit have one election, and so one worker.
        for declared, each, registered in zip(
            subscriptions, bound, await register(self._connection, bound), strict=True
        ):
            declared.first_name = each.first_name = first_name_of(self._connection.catalogue, each.app, each.name)
            subscription = keeping_outputs(self._connection, each)
            subscription.hooks = self.hooks
            self.subscriptions.append(subscription)
            for listener in self._listeners:
                listener(subscription)
            name = subscription.name
            delivery = _Delivery(
                self._connection,
                self.stopping,
                subscription,
                registered,
                self._preconditions.get(name),
                self._guards.get(name),
            )
            if not self._deliveries:
                self.spawn(self._stay_registered)
            self._deliveries.append(self.add(delivery))
            if subscription.exclusive:
                elected.setdefault(min(subscription.limit_sharers, default=name), []).append(delivery)
            else:
                self.spawn(delivery.run, cancel=False)
        for name, deliveries in elected.items():
            self.elect(name, partial(self._run_together, deliveries), cancel=False)

    async def _run_together(self, deliveries: Sequence["_Delivery"], term: Term) -> None:
        tasks = Tasks(self.fail)
        for delivery in deliveries:
            tasks.start(delivery.run(term))
        try:
            await tasks.wait()
        finally:
            await tasks.cancel()

    def for_each_subscription(self, listener: Callable[[Subscription], None]) -> None:
        """Call the listener with those that have started, and with each later one before it gets its first event."""
        self._listeners.append(listener)
        for subscription in self.subscriptions:
            listener(subscription)

    def require(self, subscription: str, precondition: Precondition) -> None:
        """Give a subscription that has not started yet a precondition."""
        self._preconditions[subscription] = precondition

    def guard(self, subscription: str, guard: Guard) -> None:
        """Wrap each membership of a subscription that has not started yet."""
        self._guards[subscription] = guard

    def running_calls(self) -> list[RunningCall]:
        """Safe on any thread."""
        tasks = list(self._isolation_lock.tasks)
        return [RunningCall(it.subscription, it.since, it.overdue_since) for it in tasks if it.queue]

    async def _stay_registered(self) -> None:
        """Check their entries each time that the catalogue is read again, since the engine may have lost them."""
        catalogue, reloaded = self._connection.catalogue, asyncio.Event()
        catalogue.on_reload.add(reloaded.set)
        try:
            while True:
                await wait_for_event(reloaded)
                await in_parts([it.register_again() for it in self._deliveries], len(self._deliveries))
        finally:
            catalogue.on_reload.discard(reloaded.set)

    # Life cycle

    async def reserve(self, subscriptions: int = 0) -> None:
        """Get the open files and the connections for what it runs, and for so many subscriptions more, or raise."""
        make_room_for_files(_FILES)
        await self._connection.engine.reserve(groups=bool(subscriptions or self.subscriptions or self._elections))

    async def is_idle(self) -> bool:
        return self.stopping.is_set() or await all_idle(self._components)

    def why_unready(self) -> str | None:
        return next(filter(None, (it.why_unready() for it in list(self._components))), None)

    def metrics(self) -> list[MetricSample]:
        return [sample for it in list(self._components) for sample in it.metrics()]

    async def on_topic_deleted(self, topic: str) -> None:
        for component in list(self._components):
            await component.on_topic_deleted(topic)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """On the way out it drains. A failure in the background ends the block, and is raised from it."""
        await self._connection.seals.admit_worker()
        self._host = host = asyncio.current_task()
        assert host
        self._connection.components.append(self)
        self._connection.failure_listeners.add(self._on_failure)
        try:
            yield
        except asyncio.CancelledError:
            if not self._host_cancelled or host.uncancel():
                raise
        finally:
            self._host = None
            try:
                await self._drain()
            finally:
                self._connection.failure_listeners.discard(self._on_failure)
                self._connection.components.remove(self)
        if self._failure:
            raise self._failure

    def _on_failure(self, error: BaseException) -> None:
        if self._failure is not None:
            return
        self._failure = error
        if self._host is None:
            return
        if self.started and web_server.is_lifespan(self._host):
            self._stop()  # The app stays open for the requests that the server has yet to finish.
            web_server.stop_server(error)
        else:
            self._host_cancelled = True
            self._host.cancel()
            self._host.add_done_callback(lambda host: web_server.stop_server_if_uncaught(host, error))

    def _stop(self) -> None:
        self.stopping.set()
        for election in self._elections:
            election.stop()

    async def _drain(self) -> None:
        self._stop()
        async with self._closing as stack:  # From the last to the first, each even if the one before is cancelled.
            stack.push_async_callback(self._cancellable.cancel, _AFTER_GRACE)
            stack.push_async_callback(self._tasks.cancel, _AFTER_GRACE)
            timeout = self._connection.grace + _AFTER_GRACE
            await asyncio.gather(self._cancellable.cancel(timeout), self._tasks.wait(timeout))


class _Delivery(Component):
    """A subscription's consumer: one for the life of the worker, or with `exclusive` one for each term."""

    def __init__(
        self,
        connection: Connection,
        stopping: asyncio.Event,
        subscription: Subscription,
        registered: RegisteredSubscription,
        precondition: Precondition | None,
        guard: Guard | None,
    ) -> None:
        self._connection = connection
        self._stopping = stopping
        self._precondition = precondition
        self._make_guard = guard
        self._subscription = subscription
        self._registered = registered
        self._consumer: Consumer | None = None
        self._guard: GuardedMembership | None = None
        self._partitions = 0  # As many as the topic had when the consumer joined. Its first publisher may change that.

    async def run(self, term: Term | None = None) -> None:
        connection, subscription = self._connection, self._subscription
        over = term.over if term else self._stopping
        outage = Backoff(f"joining the workers of {subscription.name!r}")
        seals, name, topic = connection.seals, subscription.name, subscription.topic.name
        while not over.is_set():
            if seals.stops(name, topic):
                await _first_of(over.wait(), seals.wait_until(name, topic, stopped=False))
                entry = connection.catalogue.get(REGISTRATIONS, name) or self._registered.registration
                self._registered = replace(self._registered, registration=entry)
                continue
            if self._precondition:
                await _first_of(over.wait(), self._precondition.meet())
                if over.is_set():
                    return
            try:
                self._partitions = await self._count_partitions()
                if over.is_set():
                    return
                membership = await join_group(connection, subscription.name, subscription.topic.name)
            except EngineError as error:
                await outage.pause(error)
                continue
            if over.is_set():
                await membership.close()
                return
            ends = [over]
            if self._make_guard:
                membership = self._guard = self._make_guard(self._registered, membership)
                subscription.on_read = self._guard.screen
                ends.append(self._guard.spent)
            leader = term.membership if term else None
            self._consumer = Consumer(connection, subscription, self._registered, membership, leader, connection.fail)
            self._consumer.start()
            try:
                recounted = connection.partition_counts.wait_for_other_than(topic, self._partitions)
                await _first_of(recounted, seals.wait_until(name, topic, stopped=True), *(end.wait() for end in ends))
            finally:
                await self._consumer.stop(for_good=self._stopping.is_set())
                self._consumer = None

    async def register_again(self) -> None:
        outage = Backoff(f"registering {self._subscription.name!r} again")
        await outage.outlast(
            lambda: register_again(self._connection, self._subscription, self._registered.registration)
        )

    async def is_idle(self) -> bool:
        if self._consumer is None:
            return self._precondition is not None and not self._precondition.is_busy()
        if self._guard and await self._guard.is_busy():
            return False
        if self._consumer is None or await self._consumer.is_busy():
            return False
        return await self._count_partitions() == self._partitions

    async def _count_partitions(self) -> int:
        return len(await self._connection.engine.locate(self._subscription.topic.name, "end"))


async def _first_of(*works: Awaitable[object]) -> None:
    """Wait until one is done, and cancel the others."""
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    for task in done:
        task.result()
