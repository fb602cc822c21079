"""The conversion of a user's event into a record: encoded, stamped with its envelope, and within the limits."""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from msgspec.structs import replace

from tidings._base import limits
from tidings._base.codecs.misfits import misfit
from tidings._base.errors import ConfigurationError, EngineError, InvalidEvent
from tidings._base.model.cloudevents import CONNECTOR_PATH, CORE, FROM_HEADERS, WELL_KNOWN, attribute_text, format_time
from tidings._base.model.headers import from_headers
from tidings._base.model.keys import Key
from tidings._base.model.log import OutgoingRecord
from tidings._base.model.message import causing, handling
from tidings._base.model.redaction import redacted
from tidings._base.model.topic import Topic

T = TypeVar("T")

Attributes = Mapping[str, str | int | bool]  # What a publisher adds to an event's envelope.
Stamp = Callable[[str, str, float, str | None, Attributes | None], dict[str, str]]  # `stamp`, or a `batch_stamp()`.

# These count toward no limit on an event, so that turning tracing on, here or upstream, gets none refused.
TRACE_CONTEXT = frozenset({"traceparent", "tracestate"})

# No envelope can take this many bytes without breaking its own limit, so smaller events need no closer look.
SURELY_FITS = limits.EVENT_BYTES - limits.KEY_BYTES - limits.ATTRIBUTES_BYTES

_ID_BYTES = 16


def event_record(
    topic: Topic[T],
    event: T,
    source: str,
    now: float,
    id: str | None = None,
    attributes: Attributes | None = None,
    large: bool = False,
    batch: Stamp | None = None,
) -> OutgoingRecord:
    """Raises InvalidEvent, naming the topic and the cause. `large` says that there is a blob store."""
    try:
        envelope = (batch or stamp)(source, topic.event_type, now, id, attributes)
    except (InvalidEvent, AttributeError, TypeError) as error:
        raise _refusal(topic, error) from error
    record = enveloped(topic, event, envelope, bool(attributes), large)
    if id is None:
        _derive_id(topic, record, event)
    return record


def enveloped(
    topic: Topic[T], event: T, envelope: dict[str, str], measure: bool = False, large: bool = False
) -> OutgoingRecord:
    """The event's record, in an envelope that it completes. With `measure`, even a small one's limits are checked."""
    try:
        value = topic.codec.encode(event)
        envelope["datacontenttype"] = topic.codec.content_type
        if topic.subject is not None and (subject := topic.subject_of(event)):
            envelope["subject"] = attribute_text("subject", subject)
        record = OutgoingRecord(topic.name, topic.key_of(event), value, envelope)
        if measure or len(value) > SURELY_FITS:
            check_size(record, large and not topic.internal)
    except (ConfigurationError, EngineError):
        raise
    except Exception as error:
        raise _refusal(topic, error, event) from redacted(error, [event])
    return record


def _refusal(topic: Topic[Any], error: Exception, event: object = None) -> InvalidEvent:
    too_deep = isinstance(error, RecursionError)
    reason = f"it is nested more than {limits.NESTING} levels deep" if too_deep else misfit(error, [event])
    return InvalidEvent(f"cannot publish this event to {topic.name!r}: {reason}")


def correlated(attributes: Attributes | None, correlation_id: str | None) -> Attributes | None:
    """The attributes of a publish, with its `correlation_id=`."""
    if correlation_id is None:
        return attributes
    if not (isinstance(correlation_id, str) and correlation_id):
        raise InvalidEvent("correlation_id must be a string that is not empty")
    return {**(attributes or {}), "correlationid": correlation_id}


def tombstone_record(topic: Topic[Any], key: Key, source: str, now: float, id: str | None = None) -> OutgoingRecord:
    """The record that deletes a key of an entity topic."""
    if not topic.compacted:
        raise ConfigurationError(f"only a key of an EntityTopic can be deleted, and {topic.name!r} is not one")
    if (encoded := topic.keys.encode(key)) is None:
        raise InvalidEvent(f"deleting from {topic.name!r} needs a key")
    record = OutgoingRecord(topic.name, encoded, None, stamp(source, topic.event_type, now, id))
    if id is None:
        _derive_id(topic, record, None)
    return record


def stamp(
    source: str, event_type: str, now: float, id: str | None = None, attributes: Attributes | None = None
) -> dict[str, str]:
    """A new envelope. Inside a handler it carries on the chain of the event being handled."""
    id, cause = random_id() if id is None else attribute_text("id", id), handling.get()
    envelope = caused_envelope(source, event_type, now, id, None if cause is None else cause.attributes())
    if attributes:
        for name, value in attributes.items():
            if name in CORE or name == "partitionkey" or str(name).startswith("tidings"):
                raise InvalidEvent(f"the attribute {name!r} is one that Tidings sets")
            envelope[name] = attribute_text(name, value)
        if names := from_headers(attributes):
            envelope[FROM_HEADERS] = names
    return envelope


def batch_stamp() -> Stamp:
    """A quicker `stamp` for the events of one call, whose envelopes differ only in the id and the time."""
    shared: dict[str, str] = {}
    ids = _random_ids()

    def copy(source: str, event_type: str, now: float, id: str | None, attributes: Attributes | None) -> dict[str, str]:
        if not shared:
            shared.update(stamp(source, event_type, 0, "-", attributes))
        envelope = shared.copy()
        envelope["id"] = next(ids) if id is None else attribute_text("id", id)
        envelope["time"] = format_time(now)
        return envelope

    return copy


def caused_envelope(source: str, event_type: str, now: float, id: str, cause: dict[str, str] | None) -> dict[str, str]:
    """The usual attributes of an event. `cause` is the envelope of the one before it in its chain."""
    envelope = {"specversion": "1.0", "id": id, "source": source, "type": event_type, "time": format_time(now)}
    if cause is not None:
        envelope["correlationid"] = cause.get("correlationid", cause["id"])
        envelope["causationid"] = cause["id"]
    return envelope


def derived_id(*causes: object) -> str:
    """An id that is the same whenever the same causes lead to an event, so that a repeat can be told for one."""
    # What `repr` escapes depends on the Unicode version, and so on the release of Python.
    return hashlib.blake2b(ascii(causes).encode(), digest_size=16).hexdigest()


def random_id() -> str:
    """A new id for an event."""
    return os.urandom(_ID_BYTES).hex()


def _random_ids() -> Iterator[str]:
    while True:
        yield from os.urandom(_ID_BYTES * 64).hex(" ", _ID_BYTES).split()


def _derive_id(topic: Topic[Any], record: OutgoingRecord, event: object) -> None:
    """Inside a handler, an event gets the id that it had on any earlier attempt. A request is made anew each time."""
    if (cause := causing.get()) is None or topic.internal:
        return
    contents = record
    if (sort := topic.sort_sets) and record.value:
        contents = replace(record, value=sort(event, record.value))
    if id := cause.id_for(contents, topic.compacted):
        record.attributes["id"] = id


def check_size(record: OutgoingRecord, large: bool = False) -> None:
    """With `large`, its data may go to a blob store."""
    added = record.attributes.keys() - WELL_KNOWN - TRACE_CONTEXT
    added.discard(CONNECTOR_PATH)
    if len(added) > limits.ATTRIBUTES:
        raise InvalidEvent(f"it has {len(added)} attributes, and the limit is {limits.ATTRIBUTES}")
    counted = record.attributes.items()
    envelope = sum(len(name) + len(value.encode()) for name, value in counted if name not in TRACE_CONTEXT)
    if envelope > limits.ATTRIBUTES_BYTES:
        raise InvalidEvent(f"its attributes take {envelope} bytes, and the limit is {limits.ATTRIBUTES_BYTES}")
    data = len(record.value or b"")
    if large and data > limits.LARGE_EVENT_BYTES:
        raise InvalidEvent(f"its data takes {data} bytes, and the limit is {limits.LARGE_EVENT_BYTES}")
    if not large and (size := envelope + len(record.key or b"") + data) > limits.EVENT_BYTES:
        raise InvalidEvent(
            f"it takes {size} bytes with its key and attributes, and the limit is {limits.EVENT_BYTES}. "
            "An app with blobs= can publish larger events, but not send them as commands"
        )
