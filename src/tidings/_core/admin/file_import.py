"""The import of a file of events. All are checked, and spooled to disk, before the first is published."""

import asyncio
from collections.abc import Iterator
from tempfile import SpooledTemporaryFile
from typing import IO, Any, BinaryIO

import msgspec

from tidings._base.errors import ConfigurationError, InvalidEvent, PublishError
from tidings._base.model.log import OutgoingRecord, TopicSpec
from tidings._base.model.topic import Topic
from tidings._core.admin.dead_letters import OnProgress
from tidings._core.admin.event_files import events_in
from tidings._core.admin.record_builder import CatalogueMapping, EventMapping, RecordBuilder, TopicMapping
from tidings._core.catalogue.catalogue import DECLARATIONS, TopicDeclaration
from tidings._core.catalogue.contracts import contract_in
from tidings._core.client.connection import Connection

_CHUNK_BYTES = 1024 * 1024
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(OutgoingRecord).decode


async def publish_file(
    connection: Connection,
    existing: dict[str, TopicSpec],
    topic: str | Topic[Any],
    file: BinaryIO,
    key: str | None,
    keyless: bool,
    progress: OnProgress | None,
) -> int:
    if (key is not None) + keyless + isinstance(topic, Topic) > 1:
        raise ConfigurationError(
            "the key can come from only one of a field (--key), code (--app) or nowhere (--no-key)"
        )
    if isinstance(topic, Topic):
        declared = topic.spec
        _refuse_partial(topic, connection.catalogue.get(DECLARATIONS, topic.name))
        mapping: EventMapping = TopicMapping(topic)
        for version in contract_in(connection.catalogue, topic.name).versions:  # A CloudEvent may be of an older one.
            for mark in version.marks:
                await connection.contracts.learn(topic.name, topic.codec, bytes.fromhex(mark))
    else:
        declared = Topic(topic, bytes).spec
        contract = contract_in(connection.catalogue, topic)
        mapping = CatalogueMapping(topic, connection.catalogue.get(DECLARATIONS, topic), key, keyless, contract)
    spec = existing.get(declared.name, declared)
    erasable = spec.name in connection.packer.erasable
    builder = RecordBuilder(spec, mapping, connection.source, connection.clock.stamp, erasable)
    records = (builder.build(place, json) for place, json in events_in(file))

    with SpooledTemporaryFile(4 * _CHUNK_BYTES) as spool:
        total = 0
        try:
            while added := await asyncio.to_thread(_spool_chunk, records, spool):
                total += added
        except InvalidEvent as error:
            raise InvalidEvent(f"{error}. Nothing was published") from error.__cause__
        try:
            if total and isinstance(topic, Topic):
                await connection.publish_many(topic, _unspool(spool, total, progress))
            elif total:
                [spec] = await connection.ensure(spec)
                await connection.append_many(spec, _unspool(spool, total, progress))
        except PublishError as error:
            if spec.name in existing:
                raise
            raise PublishError(f"{error.reason}. The topic may have been created", error.maybe_stored) from error
    if progress:
        progress(total, total)
    return total


def _refuse_partial(topic: Topic[Any], known: TopicDeclaration | None) -> None:
    """A consumer's Topic may leave these out. Its events would have no order, or pass no filter."""
    if known is None:
        return
    for what, ours, theirs in (
        ("key", topic.key, known.key or known.key_needs_code),
        ("subject", topic.subject, known.subject or known.subject_needs_code),
    ):
        if theirs and ours is None:
            raise ConfigurationError(
                f"this code's topic {topic.name!r} gives its events no {what}, though the topic is declared with one. "
                "Give the producer's code as --app, or leave --app out"
            )


def _spool_chunk(records: Iterator[OutgoingRecord], spool: IO[bytes]) -> int:
    """A chunk at a time, so that a cancellation does not wait for the whole file."""
    count = size = 0
    while size < _CHUNK_BYTES and (record := next(records, None)):
        packed = _encode(record)
        size += spool.write(len(packed).to_bytes(4) + packed)
        count += 1
    return count


def _unspool(spool: IO[bytes], total: int, progress: OnProgress | None) -> Iterator[OutgoingRecord]:
    spool.seek(0)
    for done in range(total):
        if progress and done % 1000 == 0:
            progress(done, total)
        yield _decode(spool.read(int.from_bytes(spool.read(4))))
