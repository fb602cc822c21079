"""The App: a service's declarations, and its life cycle."""

from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from types import MappingProxyType
from typing import Any, Self, TypeVar, overload

from tidings._admin import Admin
from tidings._base import limits
from tidings._base.errors import ConfigurationError
from tidings._base.model.command import Command
from tidings._base.model.durations import Duration, seconds
from tidings._base.model.keys import Key
from tidings._base.model.outgoing_records import Attributes, correlated
from tidings._base.model.providers import Provider
from tidings._base.model.subscription import (
    Subscription,
    check_origin,
)
from tidings._base.model.topic import Topic
from tidings._core.client import writes
from tidings._core.extensions.app_core import AppCore
from tidings._core.extensions.app_link import Declaration
from tidings._core.extensions.blob_collector import BlobCollector
from tidings._core.packing.stores import open_store
from tidings._core.worker import hosts
from tidings._declarations import Declarations
from tidings._features.commands.operation import Operation, send
from tidings._features.commands.requester import Requester
from tidings._features.delays.extension import DelaysExtension
from tidings._sync import SyncApp
from tidings.engines.interface import Settings

T = TypeVar("T")
Q = TypeVar("Q")
R = TypeVar("R")


class App(Declarations):
    """A service: it publishes events, and its subscriptions handle them.

    name: the `source` of its events, and the first part of its subscriptions' names.
    url: the engine; by default $TIDINGS_URL, or else sqlite:///tidings.db.
    grace: how long running handlers get to finish when a worker stops or gives up a partition.
    rebalance_delay: how long a new worker waits before partitions are taken from others for it.
    lease: how long a worker may be silent before others take its partitions.
    engine_timeout: how long one operation on the engine, such as an append, may take.
    renamed_from: its old name, from whose subscriptions its own go on. Leaving it in place does no harm.
    new: says that it is no other app under a new name, though it shares that one's database and looks like it.
    blobs: "s3://bucket/prefix" or "file:///folder", a store for the data of events that exceed 900 KiB.

    `async with app` connects it, for publishing. `async with app.running()` also runs its handlers. Both may be
    nested, and used again later or on another event loop.
    """

    def __init__(
        self,
        name: str,
        url: str | None = None,
        *,
        grace: Duration = 25,
        rebalance_delay: Duration = 2,
        lease: Duration = 10,
        engine_timeout: Duration = 10,
        renamed_from: str | None = None,
        new: bool = False,
        blobs: str | None = None,
    ) -> None:
        self.name = limits.check_name(name, "an app")
        check_origin(renamed_from, new, name)
        self.url = url
        settings = Settings(
            timeout=seconds(engine_timeout, "engine_timeout"),
            lease=seconds(lease, "lease"),
            rebalance_delay=seconds(rebalance_delay, "rebalance_delay", zero=True),
        )
        if blobs is not None:
            blobs = open_store(blobs, settings.timeout).url  # So that a mistake or a missing extra shows now.
        self._core = AppCore(
            self, lambda: self.url, settings, seconds(grace, "grace", zero=True), renamed_from, new, blobs
        )
        self._dependencies: dict[object, Callable[[], AsyncIterator[Any]]] = {}
        self.sync = SyncApp(self._core)
        self.attach(DelaysExtension())
        if blobs:
            self.attach(BlobCollector(self._core.connections))
        self._core.provide(Provider.of_value(type(self), self))

    def __repr__(self) -> str:
        return f"App({self.name!r})"

    # Publishing

    async def publish(
        self,
        topic: Topic[T],
        event: T,
        *,
        id: str | None = None,
        attributes: Attributes | None = None,
        correlation_id: str | None = None,
        delay: Duration | None = None,
        replace: bool = False,
    ) -> str:
        """Store the event durably, and return its id. With `delay` it enters the topic that much later.

        With `replace`, it is a timer: it takes the place of the topic's earlier delays of this `id`.
        Without `id` it gets a random one, or in a handler one that is the same on each attempt.
        `correlation_id` names the chain of events that it starts or joins, in place of the one that it would inherit.

        Raises InvalidEvent if it does not fit the topic's type or a limit, and PublishError if the engine did not
        confirm it. If the call is cancelled, the event may or may not be stored. Raises SchemaConflict if the topic's
        type would break a subscription.
        """
        attributes = correlated(attributes, correlation_id)
        return await writes.publish(self._core.connections.current(), topic, event, id, attributes, delay, replace)

    async def publish_many(
        self,
        topic: Topic[T],
        events: Iterable[T],
        *,
        id: Callable[[T], str] | None = None,
        attributes: Attributes | None = None,
        correlation_id: str | None = None,
        delay: Duration | None = None,
    ) -> list[str]:
        """Store any number of events, in order, and return their ids. `id` gives an event's id.

        A list is checked whole before any of it is sent. An iterator is sent as it is read, and an error says how
        many of its events were stored.
        """
        attributes = correlated(attributes, correlation_id)
        return await writes.publish_many(self._core.connections.current(), topic, events, id, attributes, delay)

    async def cancel_delayed(self, topic: Topic[Any], id: str) -> None:
        """Remove the topic's delayed events of this id. It is sure to, if it returns before they are due."""
        await writes.cancel_delayed(self._core.connections.current(), topic, id)

    async def delete(self, topic: Topic[Any], key: Key, *, id: str | None = None) -> str:
        """Store a tombstone for a key of an EntityTopic, and return its id. Handlers get it as None."""
        return await writes.delete(self._core.connections.current(), topic, key, id)

    # Subscribing

    @property
    def subscriptions(self) -> Mapping[str, Subscription]:
        """Those that are declared, by their full names, such as "rewards.points"."""
        return MappingProxyType(self._core.subscriptions)

    # Commands

    async def request(
        self, command: Command[Q, R], request: Q, *, timeout: Duration = 30, attributes: Attributes | None = None
    ) -> R:
        """Have one responder carry out the command now, and return its reply. A failure is not retried.

        Raises CommandFailed, CommandTimeout, and what `publish` does. A cancelled request may still be carried out.
        """
        return await self._core.client().share(Requester).request(command, request, timeout, attributes)

    async def send(
        self, command: Command[Q, R], request: Q, *, id: str | None = None, attributes: Attributes | None = None
    ) -> str:
        """Store the command durably, and return the id of its operation. Sending under that id again does nothing.

        Raises what `publish` does.
        """
        return await send(self._core.client(), command, request, id, attributes)

    def operation(self, command: Command[Any, R], id: str) -> Operation[R]:
        """The operation that `send` started under this id, in any process."""
        return Operation(self._core, command, id)

    # Running

    @overload
    def get(self, kind: Callable[..., T], /) -> T: ...
    @overload
    def get(self, kind: object, /) -> Any: ...
    def get(self, kind: object, /) -> Any:
        """The running worker's resource of this type, for code that is no handler. Safe on any thread."""
        return self._core.resources().get(kind)

    def dependency(self, kind: object, /) -> Callable[[], AsyncIterator[Any]]:
        """The resource of this type, as a function for FastAPI's `Depends`. One for a call lasts for the request."""

        async def provide() -> AsyncIterator[Any]:
            async with self._core.resources().lend(kind) as resource:
                yield resource

        return self._dependencies.setdefault(kind, provide)  # FastAPI shares a result among uses of one function.

    @property
    def admin(self) -> Admin:
        """Listings, dead letters, replay and the other operations of the command line. The app must be open."""
        return Admin(self._core.connections.current())

    async def ready(self) -> bool:
        """Whether the app is open on this event loop, its engine answers, and its connectors have their brokers."""
        try:
            client = self._core.client()
        except ConfigurationError:
            return False
        return await client.answers() and not any(worker.why_unready() for worker in self._core.workers())

    async def __aenter__(self) -> Self:
        await self._core.connections.enter()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._core.connections.exit()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[Self]:
        """Run the handlers while the block does. Leaving it, by cancellation too, drains for up to `grace`.

        A fatal error in the background cancels the block and is raised from it. In a web server it stops the server.
        """
        async with self, self._core.running():
            yield self

    @asynccontextmanager
    async def lifespan(self, site: object = None, /) -> AsyncIterator[None]:
        """`running`, as the `lifespan=` of FastAPI or Starlette. Routes find the app at `request.app.state.tidings`."""
        async with self.connected(site), self.running():
            yield

    @asynccontextmanager
    async def connected(self, site: object = None, /) -> AsyncIterator[None]:
        """Like `lifespan`, for a server that only publishes: it opens the app, and runs no handler."""
        if (state := getattr(site, "state", None)) is not None:
            state.tidings = self
        async with self:
            yield

    def _declare(self, declaration: Declaration) -> None:
        declaration(self._core)


def _django_support() -> hosts.RequestCycle:
    from tidings._features.django.requests import CallConnections

    return CallConnections()


def _sqlalchemy_support() -> hosts.SessionScopes:
    from tidings._features.sqlalchemy import scopes

    return scopes


hosts.LOADERS.django, hosts.LOADERS.sqlalchemy = _django_support, _sqlalchemy_support
