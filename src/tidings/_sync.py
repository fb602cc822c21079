"""`app.sync`: publishing and commands for code that has no event loop, such as Django, Flask and plain handlers."""

from collections.abc import Callable, Coroutine, Iterable
from itertools import islice
from typing import Any, Generic, TypeVar

from tidings._base.errors import EngineError, InvalidEvent, PublishError
from tidings._base.model.command import Command
from tidings._base.model.durations import Duration
from tidings._base.model.keys import Key
from tidings._base.model.outgoing_records import Attributes, correlated
from tidings._base.model.topic import Topic
from tidings._core.client import writes
from tidings._core.client.background import Shortcut
from tidings._core.client.connection import Connection
from tidings._core.client.publisher import APPEND_RECORDS
from tidings._core.extensions.app_core import AppCore
from tidings._features.commands.operation import Operation, OperationStatus, send
from tidings._features.commands.requester import Requester
from tidings._sync_admin import SyncAdmin

T = TypeVar("T")
Q = TypeVar("Q")
R = TypeVar("R")


class SyncApp:
    """The app's methods as blocking calls, safe from any thread or greenlet and on either side of a fork.

    The first call in a process opens the app on a background event loop, and it stays open until the process ends.
    """

    def __init__(self, core: AppCore) -> None:
        self._core = core
        self.admin = SyncAdmin(core)

    def publish(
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
        """Like `App.publish`. It blocks until the event is stored."""
        attributes = correlated(attributes, correlation_id)
        return self._store(
            lambda it: writes.publish(it, topic, event, id, attributes, delay, replace),
            lambda it: writes.publish_now(it, topic, event, id, attributes, delay, replace),
        )

    def publish_many(
        self,
        topic: Topic[T],
        events: Iterable[T],
        *,
        id: Callable[[T], str] | None = None,
        attributes: Attributes | None = None,
        correlation_id: str | None = None,
        delay: Duration | None = None,
    ) -> list[str]:
        """Like `App.publish_many`. It blocks until the events are stored."""
        attributes = correlated(attributes, correlation_id)

        def store(part: Iterable[T]) -> list[str]:
            return self._store(lambda it: writes.publish_many(it, topic, part, id, attributes, delay))

        if isinstance(events, list | tuple):
            return store(events)
        # The iterator may be a database cursor, which must be read on the caller's thread.
        ids: list[str] = []
        unread = iter(events)
        while part := list(islice(unread, APPEND_RECORDS)):
            try:
                ids += store(part)
            except InvalidEvent as error:
                raise InvalidEvent(f"after the first {len(ids)} events were stored: {error}") from error.__cause__
            except PublishError as error:
                reason = f"after the first {len(ids)} events were stored: {error.reason}"
                raise PublishError(reason, error.maybe_stored or bool(ids)) from error
        return ids

    def delete(self, topic: Topic[Any], key: Key, *, id: str | None = None) -> str:
        """Like `App.delete`. It blocks until the tombstone is stored."""
        return self._store(lambda connection: writes.delete(connection, topic, key, id))

    def cancel_delayed(self, topic: Topic[Any], id: str) -> None:
        """Like `App.cancel_delayed`. It blocks until the cancellation is stored."""
        self._store(lambda connection: writes.cancel_delayed(connection, topic, id))

    def request(
        self, command: Command[Q, R], request: Q, *, timeout: Duration = 30, attributes: Attributes | None = None
    ) -> R:
        """Like `App.request`. It blocks until the reply comes."""
        core = self._core
        return core.block_on(lambda: core.client().share(Requester).request(command, request, timeout, attributes))

    def send(
        self, command: Command[Q, R], request: Q, *, id: str | None = None, attributes: Attributes | None = None
    ) -> str:
        """Like `App.send`. It blocks until the command is stored."""
        return self._store(lambda _: send(self._core.client(), command, request, id, attributes))

    def operation(self, command: Command[Any, R], id: str) -> "SyncOperation[R]":
        """Like `App.operation`, with methods that block."""
        return SyncOperation(self._core, Operation(self._core, command, id))

    def close(self) -> None:
        """Disconnect. The next call connects again."""
        self._core.background.close()

    def _store(self, work: Callable[[Connection], Coroutine[Any, Any, T]], shortcut: Shortcut[T] | None = None) -> T:
        try:
            return self._core.background.use_connection(work, shortcut)
        except EngineError as error:
            if isinstance(error, PublishError):
                raise
            raise PublishError(f"cannot connect to publish: {error}") from error


class SyncOperation(Generic[R]):
    """An `Operation` whose methods block."""

    def __init__(self, core: AppCore, operation: Operation[R]) -> None:
        self.id = operation.id
        self._core = core
        self._operation = operation

    def status(self) -> OperationStatus[R]:
        return self._core.block_on(self._operation.status)

    def result(self, timeout: Duration | None = None) -> R:
        return self._core.block_on(lambda: self._operation.result(timeout))

    def cancel(self) -> None:
        self._core.block_on(self._operation.cancel)
