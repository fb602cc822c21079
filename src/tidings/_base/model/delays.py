"""The stored form of delayed events: records of one compacted topic, each kept until a tombstone marks its release.

A record's key is its event's topic, a digest of the event's id, and a part that is the record's own. So a tombstone
never removes an event that was delayed again under the same id, and a cancellation finds its events by a prefix.

A timer is a delay that replaces the earlier ones of its id. It is one record, so a reset is all or nothing.

A delay that waits in an outbox can be cancelled before it gets here. So each cancellation is also stored in a second
topic, which keeps it for a month, and a relay looks there before it sends a delay. A delay that was on its way at that
moment still meets the first copy, which the releaser keeps for some minutes. The relay refuses an older delay.
"""

import zlib
from collections.abc import Callable, Mapping
from typing import NamedTuple, Self

from msgspec import Struct

from tidings._base.errors import ConfigurationError, InvalidEvent
from tidings._base.model.cloudevents import attribute_text, format_time, parse_time
from tidings._base.model.durations import Duration, seconds
from tidings._base.model.formats import Format
from tidings._base.model.log import OutgoingRecord, TopicSpec
from tidings._base.model.outgoing_records import derived_id, stamp
from tidings._base.model.sequence import Version

DELAYS = TopicSpec("tidings.delays", 1, retention=3600, compacted=True)
CANCELLATIONS = TopicSpec("tidings.cancellations", 1, retention=30 * 86_400)

ID_DIGEST_LENGTH = 24
_OWN_PART_LENGTH = 12
# A name is a key without its topic. That of a relayed delay is longer, since it ends in its place in its outbox.
NAME_LENGTH = ID_DIGEST_LENGTH + _OWN_PART_LENGTH
# It starts a cancellation's own part. No hex digit sorts after it, so an id's events come before its cancellations.
CANCELLATION_MARK = "x"
# It starts a timer's own part, and is no hex digit either.
TIMER_MARK = "t"


class Due(Struct, array_like=True):
    """The start of every record. A cancellation has no due time."""

    due: float | None


class Delayed(Due, array_like=True):
    """A delayed event, with the topic that it is to enter."""

    topic: TopicSpec
    key: bytes | None
    value: bytes | None
    attributes: dict[str, str]


class Cancellation(Due, array_like=True):
    """A request to remove the earlier delayed events of one id."""

    made: float = 0.0  # By the clock of the process that asked for it.
    version: Version | None = None  # Its place in the outbox, if it came through one.

    @classmethod
    def made_at(cls, moment: float, version: Version | None = None) -> Self:
        """Rounded as an event's time is, with which it will be compared."""
        return cls(None, parse_time(format_time(moment)).timestamp(), version)

    def follows(self, made: float, version: Version | None) -> bool:
        """Whether it was asked for after a delay: by the order of commits within one outbox, and else by the clock."""
        if self.version and version and self.version.series == version.series:
            return version.number < self.version.number
        return made <= self.made

    def removes(self, delayed: Delayed, version: Version | None, *, stored_first: bool) -> bool:
        """The order of storing tells which came first, unless either of the two has waited in an outbox."""
        if self.version is None and (stored_first or version is None):
            return stored_first
        return self.follows(time_of(delayed.attributes), version)


class Place(NamedTuple):
    """Where a delay stands among those of its id."""

    offset: int
    made: float
    version: Version | None

    def is_after(self, other: "Place") -> bool:
        """Of two delays, it holds for exactly one, so that two timers never replace each other."""
        if self.version and other.version and self.version.series == other.version.series:
            return self.version.number > other.version.number
        if self.version or other.version:
            return (self.made, self.offset) > (other.made, other.offset)
        return self.offset > other.offset


# Version 2 may have waited in an outbox, so that it spares some of the delays that were stored before it.
CANCELLATION = Format("cancellation", 2, Cancellation)
# Version 2 has packed data, and timers, each of which an earlier release would take for one more delay.
DUE = Format("due time", 2, Due)
DELAYED = Format("delayed event", 2, Delayed)


def due_time(
    now: Callable[[], float], delay: Duration | None, id: str | None = None, replace: bool = False
) -> float | None:
    """When an event is to enter its topic, or None for at once. A timer always waits its turn, to replace the last."""
    if replace and (id is None or delay is None):
        raise ConfigurationError("replace=True resets the delay of an id, so give both `id` and `delay`")
    wait = 0 if delay is None else seconds(delay, "delay", zero=True)
    return now() + wait if wait or replace else None


def delayed_record(
    record: OutgoingRecord, topic: TopicSpec, due: float, version: Version | None = None, *, replace: bool = False
) -> OutgoingRecord:
    """A record for DELAYS, which has `record` enter its topic at the Unix time `due`. It keeps the event's id.

    Store it with `Client.append`, which also tells the topic's workers that they have delays to release.
    """
    if topic.compacted and record.key is None:
        raise InvalidEvent(f"topic {topic.name!r} is compacted, so each of its events needs a key")
    delayed = Delayed(due, topic, record.key, record.value, record.attributes)
    value = DELAYED.encode(delayed, needs=2 if replace or record.packed else 1)
    # A coarse clock gives many events one time, so it takes their contents to tell them from a repeat.
    # Packed data differs each time that a relay sends a row, whose version tells it apart instead.
    own = due, record.key, 0 if record.packed and version else zlib.crc32(record.value or b"")
    place = f".{version.series}.{version.number}" if version else ""
    own_part = (TIMER_MARK * replace + _own_part(record.attributes, own))[:_OWN_PART_LENGTH]
    return _record(topic.name, record.attributes, own_part + place, value)


def is_timer(name: str) -> bool:
    """Whether the record of this name replaces the earlier delays of its id."""
    return name[ID_DIGEST_LENGTH] == TIMER_MARK


def released_id(name: str, id: str) -> str:
    """A timer may go off many times, and an inbox must not take the next time for a repeat of the last."""
    return f"{id}@{name[ID_DIGEST_LENGTH + 1 : NAME_LENGTH]}" if is_timer(name) else id


def name_in(key: bytes) -> str:
    """A record's name, which is its key without the topic."""
    return key.rpartition(b"/")[2].decode()


def cancellation_record(
    topic: str, id: str, source: str, now: float, cancellation: Cancellation
) -> tuple[OutgoingRecord, OutgoingRecord]:
    """The records for DELAYS and for CANCELLATIONS that remove the topic's earlier delayed events of this id."""
    id = attribute_text("id", id)  # As publishing made it.
    value = CANCELLATION.encode(cancellation, needs=2 if cancellation.version else 1)
    original = stamp(source, DELAYS.name, now, id)
    record = _record(topic, original, CANCELLATION_MARK + _own_part(original, cancellation.version), value)
    envelope = record.attributes | {"type": CANCELLATIONS.name}
    return record, OutgoingRecord(CANCELLATIONS.name, id_prefix(topic, id), value, envelope, partition=0)


def time_of(attributes: Mapping[str, str]) -> float:
    """The event's own time, in seconds since the epoch."""
    return parse_time(attributes["time"]).timestamp()


def version_in(key: bytes) -> Version | None:
    """A delay's place in the outbox that it came through, from its record's key."""
    _, *place = name_in(key).split(".")
    return Version(place[0], int(place[1])) if place else None


def id_prefix(topic: str, id: str) -> bytes:
    """The start of the keys of all the topic's delays and cancellations of this id."""
    return key_prefix(topic) + derived_id(id)[:ID_DIGEST_LENGTH].encode()


def key_prefix(topic: str) -> bytes:
    """The start of the keys of all the topic's delays and cancellations."""
    return f"{topic}/".encode()


def delayed_topic(record: OutgoingRecord) -> str:
    """The topic that a record for DELAYS is about."""
    return (record.key or b"").partition(b"/")[0].decode()


def _own_part(original: dict[str, str], own: object) -> str:
    return derived_id(original["source"], original["time"], own)[:_OWN_PART_LENGTH]


def _record(topic: str, original: dict[str, str], own_part: str, value: bytes) -> OutgoingRecord:
    id, source, time = original["id"], original["source"], original["time"]
    envelope = {
        "specversion": "1.0",
        "id": id,
        "source": source,
        "type": DELAYS.name,
        "time": time,
        "datacontenttype": "application/octet-stream",
    }
    return OutgoingRecord(DELAYS.name, id_prefix(topic, id) + own_part.encode(), value, envelope, partition=0)
