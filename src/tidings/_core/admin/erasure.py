"""The erasure of one key of an erasable topic. It needs no running app, and repeating it finishes one cut short.

1. The erasure is noted, and after a moment no process uses the key's data keys. Its events are unreadable from here.
2. The engine overwrites those data keys as far as it can, and they are removed.
3. The key's delays, dead letters and blobs are removed, and its rows in the outboxes of the app that erases.
4. A notice in the topic has tables, mirrors and views drop the key, in order with its later events.
"""

import asyncio
from collections.abc import Iterable, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from uuid import UUID

from tidings._base.errors import ConfigurationError, FormatError, NotFound
from tidings._base.limits import UNREAD_PREFIX
from tidings._base.model.cloudevents import ERASED
from tidings._base.model.delays import DELAYED, DELAYS, DUE, key_prefix
from tidings._base.model.keys import Key, decode_key, encode_key, partition_of
from tidings._base.model.log import OutgoingRecord, TopicSpec
from tidings._base.model.outgoing_records import stamp
from tidings._base.model.packing import Packed, is_packed
from tidings._core.admin.blob_collection import delete_erased_blobs
from tidings._core.admin.dead_letters import DeadLetterAdmin
from tidings._core.admin.partial_changes import telling, tidy_afterwards
from tidings._core.catalogue.catalogue import DECLARATIONS, REGISTRATIONS
from tidings._core.client.connection import Connection
from tidings._core.log.readers import scan
from tidings._core.packing.data_keys import TRUSTED_FOR
from tidings._core.packing.stores import StoreUnavailable
from tidings._core.worker.registration import RegisteredSubscription


@dataclass(frozen=True)
class Erasure:
    """A key that has been erased, and when it last was."""

    topic: str
    key: str
    time: datetime


@dataclass(frozen=True)
class ErasureReport:
    """What an erasure did. The two lists have a sentence for each item."""

    events: int  # The key's encrypted events in the topic, with any that were erased before.
    unencrypted: int  # Those that it could not erase.
    delays: int
    dead_letters: int
    blobs: int
    pending: list[str]  # What the engine's server, or a service, has yet to remove.
    not_reached: list[str]  # What is left for the operator.


async def list_erasures(connection: Connection) -> list[Erasure]:
    await (keys := connection.packer.keys).refresh()
    return [
        Erasure(topic, decode_key(key) or "", datetime.fromtimestamp(time, UTC))
        for topic, key, time in keys.index.erasures()
    ]


async def erase_again(
    connection: Connection, specs: Mapping[str, TopicSpec], listed: Iterable[Erasure], has_readers: bool = True
) -> list[Erasure]:
    """A backup may be from before a topic was made, or was erasable."""
    known = {(it.topic, it.key): it.time.timestamp() for it in await list_erasures(connection)}
    missing = [
        it
        for it in listed
        if it.topic in specs
        and it.topic in connection.packer.erasable
        and known.get((it.topic, it.key), 0) < it.time.timestamp()
    ]
    for each in missing:
        await erase(connection, specs[each.topic], each.key, each.time.timestamp(), has_readers)
    return missing


def check_erasable(connection: Connection, topic: str) -> None:
    """The catalogue's copy must be up to date."""
    if topic not in connection.packer.erasable:
        raise ConfigurationError(
            f"topic {topic!r} is not erasable. Declare it with erasable=True, which encrypts its later events"
        )


async def erase(
    connection: Connection, spec: TopicSpec, key: Key, time: float | None = None, has_readers: bool = True
) -> ErasureReport:
    """Give the `time` of an erasure that is repeated, since outbox rows from after it are to be sent."""
    check_erasable(connection, topic := spec.name)
    stored_key, keys = await _stored_key(connection, topic, key), connection.packer.keys
    with telling("The key may be partly erased; erase it again to finish"):
        doomed = await keys.note_erasure(topic, stored_key, time := time or connection.clock.stamp())
        await asyncio.sleep(TRUSTED_FOR if has_readers else 0)
        remains = await keys.shred(doomed)
        await keys.remove(topic, doomed)
        delays = await _remove_delays(connection, topic, stored_key)
        letters = await _discard_letters(connection, topic, stored_key)
        encrypted, unencrypted = await _count(connection, spec, stored_key)
        await connection.append(spec, _notice(connection, topic, stored_key))
        for eraser in connection.setup.erasers:
            await eraser(topic, stored_key, time)
        blobs, pending = 0, [remains] if remains else []
        try:
            blobs = await delete_erased_blobs(connection, topic)
        except StoreUnavailable as error:
            pending.append(f"Its blobs are unreadable, and stay until a worker can delete them: {error}.")
    await tidy_afterwards(connection.engine)
    subscriptions = {
        name: it.options for name, it in connection.catalogue.all(REGISTRATIONS).items() if it.topic == topic
    }
    pending += _left_to_services(subscriptions)
    return ErasureReport(
        encrypted, unencrypted, delays, letters, blobs, pending, _not_reached(subscriptions, unencrypted)
    )


async def _stored_key(connection: Connection, topic: str, key: Key) -> bytes:
    """A UUID may be typed in another spelling than the one under which it is stored."""
    if not (encoded := encode_key(key)):
        raise ConfigurationError("erasing needs a key")
    await (keys := connection.packer.keys).refresh()
    if keys.index.of_key(topic, encoded) or keys.index.erased_at(topic, encoded):
        return encoded
    with suppress(ValueError):
        if keys.index.of_key(topic, usual := str(UUID(encoded.decode())).encode()):
            return usual
    return encoded


def _notice(connection: Connection, topic: str, key: bytes) -> OutgoingRecord:
    declared = connection.catalogue.get(DECLARATIONS, topic)
    envelope = stamp(connection.source, declared.event_type if declared else topic, connection.clock.stamp())
    return OutgoingRecord(topic, key, None, envelope | {ERASED: "true"})


async def _remove_delays(connection: Connection, topic: str, key: bytes) -> int:
    names, prefix = set[bytes](), key_prefix(topic)
    with suppress(NotFound):
        [start, *_] = await connection.engine.locate(DELAYS.name, "start")
        async with aclosing(scan(connection.engine, DELAYS.name, {0: start})) as batches:
            async for batch in batches:
                for record in batch.records:
                    if record.key is None or not record.key.startswith(prefix):
                        continue
                    if record.value is None:
                        names.discard(record.key)
                    elif DUE.decode(record.value).due is not None and DELAYED.decode(record.value).key == key:
                        names.add(record.key)
    if names:
        await connection.write_many(DELAYS, [(name, None) for name in names])
    return len(names)


async def _discard_letters(connection: Connection, topic: str, key: bytes) -> int:
    """That also releases the key where one of them holds it."""
    discarded = 0
    for name, entry in connection.catalogue.all(REGISTRATIONS).items():
        if entry.topic == topic or entry.topic.startswith(UNREAD_PREFIX):
            letters = DeadLetterAdmin(connection, await RegisteredSubscription.of(connection, name, entry))
            found = [it for it in await letters.entries() if it.key == key and not it.is_tombstone]
            if entry.topic != topic:  # The letters of a source of another topic can still be read, and stay.
                erased = {(it.partition, it.offset) async for it in letters.all(found) if it.data is None}
                found = [it for it in found if (it.partition, it.offset) in erased]
            if found:
                discarded += await letters.request_entries("discard", found)
    return discarded


async def _count(connection: Connection, spec: TopicSpec, key: bytes) -> tuple[int, int]:
    """The key's encrypted events, and its others."""
    starts = await connection.engine.locate(spec.name, "start")
    partition, encrypted, others = partition_of(key, len(starts)), 0, 0
    async with aclosing(scan(connection.engine, spec.name, {partition: starts[partition]})) as batches:
        async for batch in batches:
            found = [_is_encrypted(it.value) for it in batch.records if it.key == key and it.value is not None]
            encrypted, others = encrypted + sum(found), others + len(found) - sum(found)
    return encrypted, others


def _is_encrypted(value: bytes) -> bool:
    with suppress(FormatError):
        return is_packed(value) and bool(Packed.decode(value).key_id)
    return False


def _left_to_services(subscriptions: Mapping[str, Mapping[str, object]]) -> list[str]:
    pending = [
        "Rows of the key in another app's outbox. Its relay deletes them unsent, and so does `--app` if none runs."
    ]
    if names := [name for name, options in subscriptions.items() if options.get("database")]:
        pending.append(f"Views and mirrors drop the key when their workers come to it. See: {', '.join(names)}.")
    return pending


def _not_reached(subscriptions: Mapping[str, object], unencrypted: int) -> list[str]:
    left = [
        "The key itself, and the events' ids, subjects and attributes, which are not encrypted.",
        "Backups, and any engine that this one was moved from. Keep `tidings erasures --json` for a restore.",
        "Your own tables, your database's free space and log, and your services' logs and traces.",
        "Whatever readers with no subscription have kept, such as the clients of a gateway's streams.",
        "Dead letters of a connector's source in which no key could be read, since nothing tells whose they are.",
    ]
    if unencrypted:
        cause = "before the topic was erasable or by another program"
        left.insert(0, f"Its events that were stored unencrypted, {cause}: {unencrypted:,}. They can still be read.")
    if subscriptions:
        left.append(f"Whatever these subscriptions have written, published or sent on: {', '.join(subscriptions)}.")
    return left
