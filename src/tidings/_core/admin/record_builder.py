"""The conversion of an event's JSON into a record, with the key and subject that its `Topic` would give it."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, Protocol

import msgspec

from tidings._base.codecs import BytesCodec, JsonCodec
from tidings._base.codecs.json import check_nesting
from tidings._base.codecs.misfits import misfit
from tidings._base.errors import ConfigurationError, InvalidEvent
from tidings._base.model.cloudevents import attribute_text, format_time, from_structured, is_json
from tidings._base.model.keys import KeyKind, encode_key, field_of, field_text, normal_key
from tidings._base.model.log import OutgoingRecord, TopicSpec
from tidings._base.model.outgoing_records import SURELY_FITS, check_size, stamp
from tidings._base.model.redaction import redacted
from tidings._base.model.subjects import SubjectTemplate
from tidings._base.model.topic import Topic
from tidings._base.schemas.codec import SchemaCodec
from tidings._base.schemas.contract import Contract
from tidings._core.admin.event_files import NOT_UTF8, TOO_DEEP, why_not_json
from tidings._core.admin.key_kinds import key_kind
from tidings._core.catalogue.catalogue import TopicDeclaration

_parse = msgspec.json.Decoder(float_hook=float).decode  # The hook lets through numbers too large for a float.
_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


@lru_cache(1)  # An event is parsed to check it, and then for its key and its subject.
def _parse_event(json: bytes) -> Any:
    return _parse(json.decode())


class EventMapping(Protocol):
    """The way from an event's JSON to its stored data, key and subject, for one topic."""

    event_type: str
    content_type: str
    key_kind: KeyKind

    def encode(self, json: bytes) -> bytes:
        """A plain event as the topic stores it. Raises ConfigurationError if too little is known to publish one."""

    def decode(self, data: bytes) -> Any: ...

    def trimmed(self, data: bytes, event: Any) -> bytes:
        """The data without fields beyond the topic's type, where that is known."""

    def key_of(self, event: Any) -> bytes | None: ...

    def subject_of(self, event: Any) -> str | None: ...


class TopicMapping:
    """The mapping that a `Topic` object gives, which also checks each event's type."""

    def __init__(self, topic: Topic[Any]) -> None:
        topic.prepare()
        self.event_type, self.content_type = topic.event_type, topic.codec.content_type
        self.key_of, self.subject_of = topic.key_of, topic.subject_of
        self.key_kind: KeyKind = topic.keys.kind if topic.key else "text"
        self._codec = topic.codec
        self._as_json = JsonCodec[Any](topic.type)

    def encode(self, json: bytes) -> bytes:
        if is_json(self.content_type) or isinstance(self._codec, BytesCodec):
            return json
        if isinstance(self._codec, SchemaCodec):
            return self._codec.encode(self._codec.from_json(json))
        return self._codec.encode(self._as_json.decode(json))

    def decode(self, data: bytes) -> Any:
        try:
            return self._codec.decode(data)
        except Exception as error:
            raise InvalidEvent(f"it does not fit the topic's type: {misfit(error, data)}") from None

    def trimmed(self, data: bytes, event: Any) -> bytes:
        return self._codec.trimmed(data, event) if isinstance(self._codec, JsonCodec) else data


class CatalogueMapping:
    """The mapping that a topic's catalogue entry gives, if it has one, with what the user says of the key."""

    def __init__(
        self,
        topic: str,
        declared: TopicDeclaration | None,
        key: str | None,
        keyless: bool,
        contract: Contract | None = None,
    ) -> None:
        self.event_type = declared.event_type if declared else topic
        self.content_type = _content_type(declared, contract or Contract())
        self._topic = topic
        self._declared = declared
        self._told = key is not None or keyless
        self._key = key if self._told or declared is None else declared.key
        self.key_kind = key_kind(contract, self._key, from_code=bool(declared and declared.key_needs_code))
        self._subject = SubjectTemplate(declared.subject) if declared and declared.subject else None

    def encode(self, json: bytes) -> bytes:
        """The JSON as it is. It raises if the topic is undeclared and no key was named, or holds another format."""
        if not _takes_json(self.content_type):
            raise self._needs_code(f"holds {self.content_type}")
        if self._declared is None and not self._told:
            raise self._unknown_key("no service has declared it here. Start the service once, or give")
        return json

    def decode(self, data: bytes) -> Any:
        return data  # Parsed only where a field is needed: a CloudEvent that has its key may hold any bytes.

    def trimmed(self, data: bytes, event: bytes) -> bytes:
        return data

    def key_of(self, event: bytes) -> bytes | None:
        """The event's key, or None if the topic has none. It raises if only the service's code can tell."""
        if self._key is not None:
            return encode_key(field_of(_parse_event(event), self._key))
        if self._declared and self._declared.key_needs_code and not self._told:
            raise self._unknown_key("its key comes from code. Give")
        return None

    def normal(self, key: bytes | None) -> bytes | None:
        """The key as the topic stores it."""
        return normal_key(key, self.key_kind)

    def subject_of(self, event: bytes) -> str | None:
        """The event's subject, or None if the topic has none. It raises if only the service's code can tell."""
        if self._declared and self._declared.subject_needs_code:
            raise self._needs_code("gets its subjects from code")
        if self._subject is None:
            return None
        fields = _parse_event(event)
        return self._subject.fill(lambda path: field_text(fields, path))

    def _unknown_key(self, why: str) -> ConfigurationError:
        return ConfigurationError(
            f"events without a key lose their order, and the key of topic {self._topic!r} is unknown: {why} "
            "--key FIELD, --app MODULE:APP or --no-key"
        )

    def _needs_code(self, why: str) -> ConfigurationError:
        return ConfigurationError(
            f"topic {self._topic!r} {why}, so publishing JSON to it needs `tidings publish --app MODULE:APP`"
        )


def _content_type(declared: TopicDeclaration | None, contract: Contract) -> str:
    """A service that passes the events on as bytes may have declared the topic. Then its schemas tell the format."""
    stated = declared.content_type if declared else JsonCodec.content_type
    if declared and stated != BytesCodec.content_type:
        return stated
    schemas = [*(it.schema for it in contract.consumers.values()), *map(contract.written_by, contract.producers)]
    formats = [it.format for it in schemas if it]
    return f"application/{formats[0]}" if formats and "json" not in formats else stated


def _takes_json(content_type: str) -> bool:
    return is_json(content_type) or content_type == BytesCodec.content_type


class RecordBuilder:
    """Builds a topic's records from JSON, which is a plain event or a CloudEvent."""

    def __init__(
        self, topic: TopicSpec, mapping: EventMapping, source: str, now: Callable[[], float], erasable: bool = False
    ) -> None:
        self._erasable = erasable
        self._topic = topic
        self._mapping = mapping
        self._source = source
        self._now = now

    def build(self, place: str, json: bytes) -> OutgoingRecord:
        """Raises InvalidEvent, naming the place and the cause."""
        try:
            parsed = _parse_event(json)
            is_cloudevent = isinstance(parsed, dict) and "specversion" in parsed
            record = self._from_cloudevent(json) if is_cloudevent else self._from_plain(json)
            if self._topic.compacted and record.key is None:
                raise InvalidEvent("it has no key, and every event of an entity topic needs one")
            if self._erasable and not record.key:
                raise InvalidEvent("it has no key, by which it could be erased")
            if is_cloudevent or len(record.value or b"") > SURELY_FITS:
                check_size(record)
        except ConfigurationError:
            raise
        except Exception as error:  # A key function may raise anything.
            raise InvalidEvent(f"{place}: {_reason(error, json)}") from redacted(error, json)
        return record

    def _from_plain(self, json: bytes) -> OutgoingRecord:
        check_nesting(json)
        mapping = self._mapping
        envelope = stamp(self._source, mapping.event_type, self._now())
        envelope["datacontenttype"] = mapping.content_type
        return self._completed(None, mapping.encode(json), envelope)

    def _from_cloudevent(self, json: bytes) -> OutgoingRecord:
        members = _members(json)
        # A key may hold characters that an attribute may not.
        key = encode_key(_parse(members.pop("partitionkey", b"null")))
        members.pop("data_decoded", None)  # `tail` adds it, for people.
        check_nesting(bytes(members.get("data", b"")))
        envelope, data = from_structured(msgspec.json.encode(members))
        envelope.setdefault("time", format_time(self._now()))
        mapping = self._mapping
        if data is not None and is_json(envelope.get("datacontenttype", "")) and not _takes_json(mapping.content_type):
            data, envelope["datacontenttype"] = mapping.encode(data), mapping.content_type
        return self._completed(key, data, envelope)

    def _completed(self, key: bytes | None, data: bytes | None, envelope: dict[str, str]) -> OutgoingRecord:
        if data is not None:
            event = self._mapping.decode(data)
            data = self._mapping.trimmed(data, event)
            if key is None:
                key = self._mapping.key_of(event)
            if "subject" not in envelope and (subject := self._mapping.subject_of(event)):
                envelope["subject"] = attribute_text("subject", subject)
        return OutgoingRecord(self._topic.name, normal_key(key, self._mapping.key_kind), data, envelope)


def _reason(error: Exception, json: bytes) -> str:
    if isinstance(error, RecursionError):
        return TOO_DEEP
    if isinstance(error, UnicodeDecodeError):
        return NOT_UTF8
    if isinstance(error, msgspec.DecodeError) and not isinstance(error, msgspec.ValidationError):
        return why_not_json(json.decode(), str(error).removeprefix("JSON is malformed: "))
    return misfit(error, json) if isinstance(error, ValueError) else f"{type(error).__name__}({misfit(error, json)})"
