"""The functions behind `App.publish`, `publish_many`, `delete` and `cancel_delayed`, which `App` documents."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, TypeVar

from tidings._base.errors import ConfigurationError, InvalidEvent
from tidings._base.model.causes import output_order
from tidings._base.model.delays import (
    CANCELLATIONS,
    DELAYS,
    Cancellation,
    cancellation_record,
    delayed_record,
    due_time,
)
from tidings._base.model.durations import Duration
from tidings._base.model.keys import Key
from tidings._base.model.log import OutgoingRecord, TopicSpec
from tidings._base.model.outgoing_records import Attributes, batch_stamp, event_record, random_id, tombstone_record
from tidings._base.model.topic import Topic
from tidings._core.client.connection import Connection, Remainder
from tidings._core.client.publisher import APPEND_RECORDS

T = TypeVar("T")

# Beyond this a list's events are encoded twice, to check them and to send them, rather than doubled in memory.
_KEPT_BYTES = 128 * 1024 * 1024
_ENVELOPE_BYTES = 600  # About what a record takes in memory, besides its value.
# Checking a longer list gives other tasks a turn now and then.
_CHECKED_AT_ONCE = 10_000


def check_topic(topic: object) -> None:
    if not isinstance(topic, Topic):  # Only its type is shown, since it may be the event.
        raise ConfigurationError(f"the first argument must be a Topic, not {type(topic).__name__}")


async def publish(
    connection: Connection,
    topic: Topic[T],
    event: T,
    id: str | None,
    attributes: Attributes | None,
    delay: Duration | None,
    replace: bool,
) -> str:
    if spec := _ready_spec(connection, topic, delay, replace):
        record = connection.stamped(_new_record(connection, topic, event, id, attributes))
        await connection.append(spec, record)
        return record.attributes["id"]
    if topic.has_registry:
        await connection.contracts.enrol(topic.codec)
    record = _new_record(connection, topic, event, id, attributes)
    if (due := due_time(connection.clock.now, delay, id, replace)) is None:
        await _wait_for_outputs(topic)
        await connection.publish(topic, record)
    else:
        spec, delays = await connection.prepare_delays(topic)
        if connection.packer.concerns(connection.stamped(record)):
            [record] = await connection.packer.pack(topic.name, [record])
        await connection.append(delays, delayed_record(record, spec, due, replace=replace))
    return record.attributes["id"]


def publish_now(
    connection: Connection,
    topic: Topic[T],
    event: T,
    id: str | None,
    attributes: Attributes | None,
    delay: Duration | None,
    replace: bool,
) -> tuple[str, Remainder | None] | None:
    """As much of `publish` as any thread can do: the event's id and what is left, or None if it cannot begin."""
    if not (spec := _ready_spec(connection, topic, delay, replace)):
        return None
    record = connection.stamped(_new_record(connection, topic, event, id, attributes))
    return record.attributes["id"], connection.append_now(spec, record)


def _ready_spec(connection: Connection, topic: Topic[Any], delay: Duration | None, replace: bool) -> TopicSpec | None:
    """The topic as it really is, if a publish needs no step but its append. Safe on any thread."""
    check_topic(topic)
    has_steps = delay is not None or replace or topic.has_registry or output_order(topic.name)
    return None if has_steps else connection.prepared(topic)


def _new_record(
    connection: Connection, topic: Topic[T], event: T, id: str | None, attributes: Attributes | None
) -> OutgoingRecord:
    return event_record(topic, event, connection.source, connection.clock.stamp(), id, attributes, connection.has_blobs)


async def _wait_for_outputs(topic: Topic[Any]) -> None:
    """A handler with `to=` publishes to that topic behind the outputs of its earlier calls."""
    if order := output_order(topic.name):
        await order.wait()


async def publish_many(
    connection: Connection,
    topic: Topic[T],
    events: Iterable[T],
    id: Callable[[T], str] | None,
    attributes: Attributes | None,
    delay: Duration | None,
) -> list[str]:
    check_topic(topic)
    await connection.contracts.enrol(topic.codec)
    due = due_time(connection.clock.now, delay)
    ids: list[str] = []
    source, now, large, stamp = connection.source, connection.clock.stamp, connection.has_blobs, batch_stamp()

    def record_of(number: int, event: T, id: Callable[[T], str] | None) -> OutgoingRecord:
        try:
            return event_record(topic, event, source, now(), id(event) if id else None, attributes, large, stamp)
        except InvalidEvent as error:
            raise InvalidEvent(f"event {number + 1} of the batch: {error}") from error.__cause__

    def records_from(first: int) -> Iterator[OutgoingRecord]:
        for number, event in enumerate(islice(events, first, None), first):
            ids.append((record := record_of(number, event, id)).attributes["id"])
            yield record

    async def checked(events: Sequence[T]) -> Iterable[OutgoingRecord]:
        kept: list[OutgoingRecord] = []
        size = 0
        for number, event in enumerate(events):
            if number >= _CHECKED_AT_ONCE and number % APPEND_RECORDS == 0:
                await asyncio.sleep(0)
            if size < _KEPT_BYTES:
                kept.append(record := record_of(number, event, id))
                ids.append(record.attributes["id"])
                size += len(record.value or b"") + _ENVELOPE_BYTES
            else:  # An id that a handler derived for the check would count as published.
                record_of(number, event, id or (lambda _: random_id()))
        return kept if size < _KEPT_BYTES else chain(kept, records_from(len(kept)))

    records = await checked(events) if isinstance(events, Sequence) else records_from(0)
    if due is None:
        await _wait_for_outputs(topic)
        await connection.publish_many(topic, records)
    else:
        spec, delays = await connection.prepare_delays(topic)
        await connection.append_many(spec, map(connection.stamped, records), (delays, due))
    return ids


async def cancel_delayed(connection: Connection, topic: Topic[Any], id: str) -> None:
    check_topic(topic)
    await connection.contracts.enrol(topic.codec)
    await connection.prepare_delays(topic)
    await connection.packer.pack(topic.name, [])  # So that it overtakes no delay that is being packed.
    await store_cancellations(connection, topic.name, [id])


async def store_cancellations(connection: Connection, topic: str, ids: Iterable[str]) -> None:
    now = connection.clock.stamp()
    pairs = [cancellation_record(topic, id, connection.source, now, Cancellation.made_at(now)) for id in ids]
    for declared, records in zip((DELAYS, CANCELLATIONS), zip(*pairs, strict=True), strict=False):
        [spec] = await connection.ensure(declared)
        await connection.append_many(spec, records)


async def delete(connection: Connection, topic: Topic[Any], key: Key, id: str | None) -> str:
    check_topic(topic)
    await connection.contracts.enrol(topic.codec)  # So that it overtakes no event that waits there.
    record = tombstone_record(topic, key, connection.source, connection.clock.stamp(), id)
    await _wait_for_outputs(topic)
    await connection.publish(topic, record)
    return record.attributes["id"]
