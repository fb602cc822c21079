"""Outputs: the events that a handler with `to=` returns, their records, and the types of its decorators."""

import inspect
import typing
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, Concatenate, ParamSpec, Protocol, TypeAlias, TypeVar, overload

from tidings._base.annotations import union_members
from tidings._base.errors import ConfigurationError
from tidings._base.model import signatures
from tidings._base.model.causes import digest
from tidings._base.model.log import OutgoingRecord, Record
from tidings._base.model.outgoing_records import caused_envelope, enveloped, event_record
from tidings._base.model.signatures import Function
from tidings._base.model.topic import Topic

T = TypeVar("T")
U = TypeVar("U")
P = ParamSpec("P")

Output: TypeAlias = U | Sequence[U | Sequence[U] | None] | None


class OutputDecorator(Protocol[T, U]):
    """The decorator of a handler that takes a T and returns events of type U. It returns the handler unchanged."""

    @overload
    def __call__(
        self, handler: Callable[Concatenate[T, P], Awaitable[Output[U]]], /
    ) -> Callable[Concatenate[T, P], Coroutine[Any, Any, Output[U]]]: ...
    @overload
    def __call__(
        self, handler: Callable[Concatenate[T, P], Output[U]], /
    ) -> Callable[Concatenate[T, P], Output[U]]: ...


class Target:
    """The topic in a handler's `to=`."""

    def __init__(self, topic: Topic[Any]) -> None:
        if not isinstance(topic, Topic):
            raise ConfigurationError(f"`to` takes a Topic, not a {type(topic).__name__}")
        self.topic = topic
        event_types = [typing.get_origin(it) or it for it in union_members(topic.type) or [topic.type]]
        # On a topic of lists, a list is one event.
        self.several = {kind for kind in (list, tuple) if kind not in event_types and Sequence not in event_types}

    def events(self, result: Any) -> list[Any]:
        """The events in what a handler has returned, in which an item may be a list too."""
        if type(result) not in self.several:
            return [] if result is None else [result]
        return [
            event for item in result for event in (item if type(item) in self.several else [item]) if event is not None
        ]


class RecordMaker:
    """The maker of the records of one subscription's outputs. Use it in the context of the handler's call.

    As for what a handler publishes, an id is a digest of the subscription, the event in hand and the contents. These
    take a shorter way to it, since all of a call's outputs are known at once.
    """

    def __init__(
        self, target: Target, subscription: str, source: str, now: Callable[[], float], large: bool = False
    ) -> None:
        self._large = large
        self._target = target
        self._topic = target.topic
        self._subscription = subscription
        self._source = source
        self._now = now

    def for_event(self, result: Any, cause: Record, reapply: int) -> Sequence[OutgoingRecord]:
        """The records of what a handler returned for the event `cause`."""
        if type(result) is OutgoingRecord:  # From one of Tidings' own handlers.
            return (result,)
        before = cause.attributes()
        if type(result) not in self._target.several:
            return (self._record(result, before, reapply, before),)
        return self._records(result, before, reapply, before)

    def for_term(self, result: Any, term: int) -> Sequence[OutgoingRecord]:
        """Those of a leader, which has no event in hand."""
        return self._records(result, {"source": "", "id": str(term)}, 0, None)

    def for_batch(self, result: Any, causes: Sequence[Record], reapplied: Sequence[int]) -> Sequence[OutgoingRecord]:
        """With an item for each event, the ids are the same however a later attempt divides the events."""
        if type(result) in self._target.several and len(result) == len(causes):
            pairs = zip(result, causes, reapplied or [0] * len(causes), strict=True)
            return [
                record
                for item, cause, reapply in pairs
                if item is not None
                for record in self._records(item, cause.attributes(), reapply, None)
            ]
        return [
            event_record(self._topic, event, self._source, self._now(), large=self._large)
            for event in self._target.events(result)
        ]

    def _records(
        self, result: Any, origin: dict[str, str], reapply: int, cause: dict[str, str] | None
    ) -> list[OutgoingRecord]:
        records = [self._record(event, origin, reapply, cause) for event in self._target.events(result)]
        if len(records) > 1:
            self._tell_apart(records)
        return records

    def _record(self, event: Any, origin: dict[str, str], reapply: int, cause: dict[str, str] | None) -> OutgoingRecord:
        topic = self._topic
        envelope = caused_envelope(self._source, topic.event_type, self._now(), "", cause)
        record = enveloped(topic, event, envelope, False, self._large)
        data = topic.sort_sets(event, record.value) if topic.sort_sets and record.value else record.value
        identity = self._subscription, origin["source"], origin["id"], reapply, topic.name, record.key, data
        record.attributes["id"] = digest(identity)
        return record

    def _tell_apart(self, records: list[OutgoingRecord]) -> None:
        """Equal events are still two. A state also depends on the one before it, or a repeat could leave that one."""
        latest: dict[object, str] = {}
        for record in records:
            group = record.key if self._topic.compacted else record.attributes["id"]
            if group in latest:
                record.attributes["id"] = digest((record.attributes["id"], latest[group]))
            latest[group] = record.attributes["id"]


def followed_by(function: Function, take: Callable[..., object]) -> Function:
    """The function, calling `take(result, *arguments)` with each result other than None. It is async if that is."""

    async def finish(outcome: Awaitable[object], arguments: tuple[object, ...]) -> None:
        if (result := await outcome) is not None:
            take(result, *arguments)

    async def awaited(*arguments: object) -> None:
        if (result := await function(*arguments)) is not None:
            take(result, *arguments)

    def plain(*arguments: object) -> Awaitable[None] | None:
        if (result := function(*arguments)) is not None:
            if inspect.isawaitable(result):  # An async function behind a plain wrapper.
                return finish(result, arguments)
            take(result, *arguments)
        return None

    return signatures.named_for(function, awaited if signatures.is_async(function) else plain)
