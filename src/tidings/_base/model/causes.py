"""The ids of what a handler publishes, which are the same on each attempt so that a repeat can be told for one.

An id is a digest of the subscription's first name, the event being handled, the contents, and how many equal events the
call has published before. Where it is in doubt whether two events are one, they get different ids: a repeat is allowed,
but an inbox would drop the second of two events that share an id.
"""

import itertools
from collections.abc import Collection, Iterator, Sequence
from hashlib import blake2b
from typing import Protocol

import msgspec

from tidings._base.model.log import OutgoingRecord, Record
from tidings._base.model.message import causing, handling, handling_together
from tidings._base.model.outgoing_records import TRACE_CONTEXT

# These are no part of an event's contents. They may differ from one attempt to the next, the source after a rename.
_INCIDENTAL = TRACE_CONTEXT | {"id", "time", "source"}
_REMEMBERED_EVENTS = 50_000

# An event's source and id, and the number of the replay that applies it again, or 0.
_Identity = tuple[str, str, int]
# The ids that one failed call gave out and that no other call is using, by the digest of their contents.
_Spare = dict[str, list[str]]

_pack = msgspec.msgpack.Encoder().encode


def digest(parts: object) -> str:
    """Like `derived_id`, and much quicker on an event's bytes. Ids that a release has stored keep that form."""
    return blake2b(_pack(parts), digest_size=16).hexdigest()


class FailedBatches:
    """A record of what one subscription's failed calls with several events have published.

    Those events run again in other lists, and nothing says which of them caused what. So a later call with any of them
    takes over the id of an equal event. Each id goes to one call that succeeds, so none can hide a second event.
    """

    def __init__(self) -> None:
        self.by_event: dict[_Identity, list[_Spare]] = {}

    def add(self, events: Sequence[_Identity], spare: _Spare) -> None:
        for event in events:
            self.by_event[event] = [*self.by_event.pop(event, []), spare]
        # Dead letters, and events whose partition has moved, may never come back.
        for event in list(itertools.islice(self.by_event, max(0, len(self.by_event) - _REMEMBERED_EVENTS))):
            del self.by_event[event]

    def spares_of(self, events: Sequence[_Identity]) -> list[_Spare]:
        return list({id(spare): spare for event in events for spare in self.by_event.get(event, ())}.values())


class OutputOrder(Protocol):
    """The way for a handler to publish behind the outputs that earlier calls have queued for `topic`."""

    topic: str

    async def wait(self) -> None: ...


def output_order(topic: str) -> OutputOrder | None:
    """What a publish to the topic must wait for, if it is made by a call that is under way."""
    cause = causing.get()
    if type(cause) is not Cause or (order := cause.output_order) is None or order.topic != topic:
        return None
    return order if cause.in_hand is (handling.get() or handling_together.get()) else None


class Cause:
    """The handler call under way in one task, as the source of ids. It does no work until a call publishes."""

    __slots__ = ("failed", "in_hand", "output_order", "outputs", "reapplied", "skipped", "started", "subscription")

    def __init__(self, subscription: str, failed: FailedBatches | None) -> None:
        self.subscription = subscription
        self.failed = failed  # In a subscription that takes batches.
        self.in_hand: Record | Sequence[Record] | None = None  # The very object that is in the call's context.
        self.reapplied: Sequence[int] = ()  # `Message.reapply` of each record. It is empty if all are 0.
        self.skipped = False  # An inbox knew every event for a duplicate, so the user's handler did not run.
        self.outputs: Sequence[OutgoingRecord] = ()  # What a handler with `to=` has returned, until that is queued.
        self.output_order: OutputOrder | None = None  # In a subscription with `to=`.
        self.started: list[_Ids] = []  # Each call begins with an empty one.

    def id_for(self, record: OutgoingRecord, compacted: bool) -> str | None:
        """None if the caller's own call is over: a task that outlives it may be working for other events by now."""
        started, own = self.started, handling.get() or handling_together.get()
        if own is not self.in_hand:
            return None
        if not started:
            started.append(_Ids(self, own))  # If two threads get here together, both use the first.
        return started[0].next(record, compacted) if started[0].in_hand is own else None

    def end(self, succeeded: bool) -> None:
        if self.failed and self.in_hand and (self.started or (succeeded and self.failed.by_event)):
            (self.started[0] if self.started else _Ids(self, self.in_hand)).end(succeeded)


class _Ids:
    """The ids of one call. Its threads may share it, so each change is one atomic operation."""

    def __init__(self, cause: Cause, in_hand: Record | Sequence[Record]) -> None:
        self.in_hand = in_hand
        self._subscription = cause.subscription
        self._failed = cause.failed
        self._events: list[_Identity] = []
        self._by_id: dict[str, tuple[_Identity, str]] = {}  # With its correlation id.
        for number, record in enumerate([in_hand] if isinstance(in_hand, Record) else in_hand):
            id = (envelope := record.attributes())["id"]
            self._events.append(event := (envelope["source"], id, cause.reapplied[number] if cause.reapplied else 0))
            self._by_id.setdefault(id, (event, envelope.get("correlationid", id)))
        self._whole = self._events[0] if len(self._events) == 1 else digest(self._events)
        self._spares: Collection[_Spare] = cause.failed.spares_of(self._events) if cause.failed else ()
        self._counts: dict[tuple[_Identity | str, str], Iterator[int]] = {}
        self._states: dict[tuple[str, bytes | None], str] = {}
        self._taken: dict[str, list[str]] = {}  # Each id that was taken over, and where to put it back.
        self._unattributed: _Spare = {}

    def next(self, record: OutgoingRecord, compacted: bool) -> str:
        attributes = record.attributes.copy()
        for name in _INCIDENTAL:
            attributes.pop(name, None)
        event, correlation = self._by_id.get(attributes.get("causationid", ""), (None, None))
        if event is not None:
            del attributes["causationid"]
            if attributes.get("correlationid") == correlation:
                del attributes["correlationid"]
        # After A on one attempt and B, A on the next, an inbox that took that A for a repeat would be left with B.
        before = self._states.get((record.topic, record.key)) if compacted else None
        contents = digest((record.topic, record.key, record.value, sorted(attributes.items()), before))
        if compacted:
            self._states[record.topic, record.key] = contents
        if self._spares and (taken := self._take_over(contents)) is not None:
            return taken
        origin = event or self._whole
        count = self._counts.setdefault((origin, contents), itertools.count())
        while (id := digest((self._subscription, origin, contents, next(count)))) in self._taken:
            pass
        if event is None and len(self._events) > 1:
            self._unattributed.setdefault(contents, []).append(id)
        return id

    def end(self, succeeded: bool) -> None:
        assert self._failed
        if succeeded:
            for event in self._events:
                self._failed.by_event.pop(event, None)
            return
        for id, ids in list(self._taken.items()):
            ids.append(id)
        if self._unattributed:
            self._failed.add(self._events, self._unattributed)

    def _take_over(self, contents: str) -> str | None:
        for spare in self._spares:
            if ids := spare.get(contents):
                try:
                    id = ids.pop()
                except IndexError:  # A call on another thread was quicker.
                    continue
                self._taken[id] = ids
                return id
        return None
