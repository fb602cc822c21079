"""The intake of a source, which stores messages in its topic, or keeps them as its dead letters.

What does not fit goes to an internal topic. The source's subscription reads that, and rejects each event at first
sight. So these dead letters are listed, redriven and discarded like any others. Their data is packed as for the
source's topic, so that it is erased with its key there.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from tidings._features.connectors.incoming import DELETED, Incoming
from tidings.extend import (
    DECLARATIONS,
    BytesCodec,
    CatalogueMapping,
    Client,
    ConfigurationError,
    InternalTopic,
    InvalidEvent,
    JsonCodec,
    Message,
    OutgoingRecord,
    Reject,
    Topic,
    TopicSpec,
    UnknownSchema,
    check_size,
    cloudevents,
    contract_in,
    encode_key,
    handling,
    headline,
    limits,
    misfit,
)

_REASON, _PART = "connectorerror", "connectorpart"
_PART_BYTES = 800 * 1024
_SURELY_FITS = limits.EVENT_BYTES - limits.KEY_BYTES - limits.ATTRIBUTES_BYTES
_FEW_ATTRIBUTES = 12


def unread_topic(source: str) -> Topic[bytes]:
    """Its events are copied to the dead letters at once, so it need not keep them for long."""
    return InternalTopic(limits.UNREAD_PREFIX + source, bytes, partitions=1, retention=7 * 86_400)


class Intake:
    """The way into one topic. One that is given by its name alone gets its key and subject from the catalogue."""

    def __init__(self, client: Client, topic: Topic[Any] | TopicSpec, unread: Topic[bytes]) -> None:
        self._client = client
        self._topic = topic if isinstance(topic, Topic) else None
        self._spec = topic.spec if isinstance(topic, Topic) else topic
        self._unread = unread
        self._mapping: CatalogueMapping
        self.event_type = self._spec.name

    async def prepare(self) -> None:
        """Call this before each list of events."""
        client = self._client
        if self._topic:
            await client.publish_records(self._topic, [])
            self.event_type = self._topic.event_type
        else:
            [self._spec] = await client.ensure(self._spec)
            self._mapping = self._declared_mapping()
            self.event_type = self._mapping.event_type

    def _declared_mapping(self) -> CatalogueMapping:
        catalogue, name = self._client.catalogue, self._spec.name
        return CatalogueMapping(name, catalogue.get(DECLARATIONS, name), None, False, contract_in(catalogue, name))

    async def sort(self, events: Sequence[Incoming]) -> tuple[list[OutgoingRecord], list[OutgoingRecord], int]:
        """The records for the topic, those for the dead letters, and the number of messages among the latter."""
        good, bad = [], list[OutgoingRecord]()
        for event in events:
            try:
                try:
                    good.append(self._record(event))
                except UnknownSchema:
                    good.append(await self._record_with_new_schema(event))
            except InvalidEvent as error:
                bad += self._letters(event, error)
        return good, bad, len(events) - len(good)

    async def store(self, good: Sequence[OutgoingRecord], bad: Sequence[OutgoingRecord] = ()) -> None:
        if self._topic:
            await self._client.publish_records(self._topic, good)
        else:  # Publishing would put a declaration of ours in the place of its owner's.
            await self._client.append_many(self._spec, good)
        if bad:
            await self._client.publish_records(self._unread, await self._packed(bad))

    async def _packed(self, letters: Sequence[OutgoingRecord]) -> list[OutgoingRecord]:
        """The attributes are left out meanwhile, since with them a letter might be taken for a large event."""
        name = self._spec.name
        packed = await self._client.packer.pack(name, [OutgoingRecord(name, it.key, it.value, {}) for it in letters])
        return [replace(it, value=data.value) for it, data in zip(letters, packed, strict=True)]

    async def reconsider(self, data: bytes, message: Message) -> None:
        """Make a dead letter of an unread message, or put one that is redriven into the topic if it fits now."""
        record = handling.get()
        assert record
        attributes = record.attributes()
        reason = attributes.pop(_REASON)
        if not message.redriven or _PART in attributes:
            raise Reject(reason)
        await self.prepare()
        good, bad, _ = await self.sort([Incoming(attributes, data, message.key, False, None)])
        if bad:
            raise Reject(bad[0].attributes[_REASON])
        await self.store(good)

    def _record(self, event: Incoming) -> OutgoingRecord:
        """Raises InvalidEvent or UnknownSchema."""
        attributes, name = event.attributes, self._spec.name
        if event.defect:
            raise InvalidEvent(event.defect)
        large = self._client.has_blobs
        if len(event.data) > (limit := limits.LARGE_EVENT_BYTES if large else limits.EVENT_BYTES):
            raise InvalidEvent(f"it takes {len(event.data)} bytes, and the limit is {limit}")
        if self._spec.compacted and not event.data and attributes.get(DELETED) == "true":
            attributes = {name: value for name, value in attributes.items() if name != DELETED}
            record = OutgoingRecord(name, None, None, attributes)
        else:
            try:
                record = self._typed(event, self._topic) if self._topic else self._untyped(event)
            except UnknownSchema:
                raise
            except Exception as error:  # The user's validators and key function may raise anything.
                raise InvalidEvent(f"it does not fit {name!r}: {misfit(error, event.data)}") from None
        if record.key is None and event.key:
            record.key = self._topic.keys.encode(event.key) if self._topic else encode_key(event.key)
        if record.key is None and self._spec.compacted:
            raise InvalidEvent("it has no key, and every event of an entity topic needs one")
        if not record.key and name in self._client.packer.erasable:
            raise InvalidEvent("it has no key, by which it could be erased")
        if len(event.data) > _SURELY_FITS // 6 or len(attributes) > _FEW_ATTRIBUTES:  # JSON can swell text sixfold.
            check_size(record, large)
        return record

    def _typed(self, event: Incoming, topic: Topic[Any]) -> OutgoingRecord:
        data, attributes, codec = event.data, event.attributes, topic.codec
        try:
            value = codec.decode(data)
        except ValueError:
            if not (topic.type is str and isinstance(codec, JsonCodec)):
                raise
            data, attributes["datacontenttype"] = codec.encode(value := data.decode()), codec.content_type
        if "datacontenttype" not in attributes:
            attributes["datacontenttype"] = _guess_type(event) if isinstance(codec, BytesCodec) else codec.content_type
        if topic.subject is not None and (subject := topic.subject_of(value)):
            attributes["subject"] = cloudevents.attribute_text("subject", subject)
        return OutgoingRecord(topic.name, topic.key_of(value), data, attributes)

    def _untyped(self, event: Incoming) -> OutgoingRecord:
        mapping, key = self._mapping, None
        if "datacontenttype" not in event.attributes:
            event.attributes["datacontenttype"] = _guess_type(event)
        with suppress(ConfigurationError):  # The key comes from code, so the broker's group stands in.
            key = mapping.normal(mapping.key_of(event.data))
        with suppress(ConfigurationError):
            if subject := mapping.subject_of(event.data):
                event.attributes["subject"] = cloudevents.attribute_text("subject", subject)
        return OutgoingRecord(self._spec.name, key, event.data, event.attributes)

    async def _record_with_new_schema(self, event: Incoming) -> OutgoingRecord:
        assert self._topic
        await self._client.contracts.learn(self._topic.name, self._topic.codec, event.data)
        try:
            return self._record(event)
        except UnknownSchema as error:
            raise InvalidEvent(f"it does not fit {self._topic.name!r}: {error}") from None

    def _letters(self, event: Incoming, error: InvalidEvent) -> Iterator[OutgoingRecord]:
        """One, or for a message that is too large for an event, one for each of its parts."""
        reason, key = headline(error).removeprefix("InvalidEvent: ")[:240], self._key_of_letter(event)
        attributes = event.attributes | {_REASON: reason}
        whole = OutgoingRecord(self._unread.name, key, event.data, attributes)
        try:
            check_size(OutgoingRecord(whole.topic, key, None, event.attributes))
        except InvalidEvent:
            whole.attributes = attributes = {it: attributes[it] for it in (*cloudevents.REQUIRED, "time", _REASON)}
        if len(event.data) <= _SURELY_FITS - 1024:
            yield whole
            return
        starts = range(0, len(event.data), _PART_BYTES)
        for number, start in enumerate(starts, 1):
            part = {
                "id": f"{attributes['id'][:200]}.{number}",
                _PART: f"{number}/{len(starts)}",
                _REASON: f"{reason}. This is part {number} of {len(starts)}",
            }
            yield OutgoingRecord(whole.topic, key, event.data[start : start + _PART_BYTES], attributes | part)

    def _key_of_letter(self, event: Incoming) -> bytes | None:
        """The broker's key. For an erasable topic it is the key that the event would have had, if that can be read."""
        topic = self._topic
        if self._spec.name not in self._client.packer.erasable:
            with suppress(InvalidEvent):
                return encode_key(event.key)
            return None
        with suppress(Exception):  # The user's validators and key function may raise anything.
            if topic and (key := topic.key_of(topic.codec.decode(event.data))):
                return key
        mapping = self._declared_mapping() if topic else self._mapping
        with suppress(Exception):
            if key := mapping.key_of(event.data):
                return mapping.normal(key)
        with suppress(InvalidEvent):
            return mapping.normal(topic.keys.encode(event.key) if topic else encode_key(event.key))
        return None


def _guess_type(event: Incoming) -> str:
    """For a message that states none, so that a sink sends text on as text."""
    try:
        msgspec.json.decode(event.data, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return "text/plain; charset=utf-8" if event.text else BytesCodec.content_type
    return JsonCodec.content_type
