"""The sender, which appends outbox rows to their topics."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tidings._features.database.cancellations import CancellationCheck, StagedDelay
from tidings._features.database.destinations import DESTINATION
from tidings._features.database.outbox import OutboxRow
from tidings._features.database.row_packing import pack_rows
from tidings._features.database.stager import BODY, OutboxBody
from tidings._features.database.store import DatabaseError
from tidings.extend import (
    DECLARATIONS,
    Client,
    ConfigurationError,
    EngineError,
    FormatError,
    InvalidEvent,
    OutgoingRecord,
    PublishError,
    TidingsError,
    TopicSpec,
    delay_records,
    limits,
    printable,
    sequence,
)


@dataclass
class SendBatch:
    """Outbox rows that are being sent together. Once one of a key has been refused, those after it are left out."""

    ready: list[tuple[OutboxRow, TopicSpec, OutgoingRecord]] = field(default_factory=list)
    sent: list[tuple[OutboxRow, TopicSpec]] = field(default_factory=list)
    cancelled: list[OutboxRow] = field(default_factory=list)  # Cancelled delays, and events whose key was erased.
    refused: dict[str, tuple[OutboxRow, str]] = field(default_factory=dict)  # By lane.

    def takes(self, row: OutboxRow) -> bool:
        return row.ordering_key not in self.refused or row.id < self.refused[row.ordering_key][0].id

    def refuse(self, row: OutboxRow, reason: str) -> None:
        if self.takes(row):
            self.refused[row.ordering_key] = (row, printable(reason[:2000]))


class Sender:
    """A relay's writer to the engine. It also creates the topics that are missing."""

    def __init__(self, client: Client, cancellations: CancellationCheck) -> None:
        self._client = client
        self._cancellations = cancellations
        self._topics: dict[bytes, TopicSpec] = {}  # As they really are, by destination.

    async def pack(self, rows: Sequence[tuple[OutboxRow, str]]) -> SendBatch:
        """Make a record of each row, with its series, and create the topics that are missing."""
        batch = SendBatch()
        unusable: dict[bytes, str] = {}
        readable = []
        for row, series in rows:
            try:
                readable.append((row, BODY.decode(row.body), sequence.Version(series, row.id)))
            except FormatError as error:
                batch.refuse(row, str(error))
        cancelled = await self._find_cancelled([each for each in readable if each[1].due is not None], batch)
        readable = await pack_rows(self._client, readable, cancelled, batch.refuse)
        for row, body, version in readable:
            if batch.refused and not batch.takes(row):
                continue
            try:
                if row.id in cancelled:
                    batch.cancelled.append(row)
                elif body.cancels and body.due is None:
                    batch.ready += [(row, *each) for each in await self._cancellation_records(body, version)]
                else:
                    spec = self._topics.get(body.destination) or await self._declare(body.destination, unusable)
                    batch.ready.append((row, *await self._record(spec, body, version)))
            except EngineError:
                raise
            except TidingsError as error:
                batch.refuse(row, str(error))
        return batch

    async def send(self, batch: SendBatch) -> None:
        """Raises EngineError if the engine is away, which is the fault of no row."""
        if not batch.ready:
            return
        results = await self._client.append([(spec, record) for _, spec, record in batch.ready])
        failed = set()
        for (row, spec, _), result in zip(batch.ready, results, strict=True):
            if isinstance(result, PublishError):
                batch.refuse(row, result.reason)
                failed.add(spec.name)
        # A row behind one whose outcome is unknown stays too, so that the two are sent again in order.
        batch.sent = [(row, spec) for row, spec, _ in batch.ready if not batch.refused or batch.takes(row)]
        for topic in failed:  # It may have been deleted.
            self._client.forget(topic)
        if failed:
            self._topics = {destination: spec for destination, spec in self._topics.items() if spec.name not in failed}
            if not batch.sent:
                await self._client.ping()

    async def _record(
        self, spec: TopicSpec, body: OutboxBody, version: sequence.Version
    ) -> tuple[TopicSpec, OutgoingRecord]:
        if spec.compacted and body.key is None:
            raise InvalidEvent(f"topic {spec.name!r} is compacted, so each of its events needs a key")
        if body.due is None:
            return spec, OutgoingRecord(
                spec.name, body.key, body.value, body.attributes | version.attributes(), packed=body.packed
            )
        # A delayed event takes its place when it enters its topic, so it must not look like an old version then.
        attributes = {
            name: value for name, value in body.attributes.items() if name not in (sequence.SEQUENCE, sequence.SERIES)
        }
        [delays] = await self._client.ensure(delay_records.DELAYS)
        return delays, delay_records.delayed_record(
            OutgoingRecord(spec.name, body.key, body.value, attributes, packed=body.packed),
            spec,
            body.due,
            version,
            replace=body.cancels,
        )

    async def _cancellation_records(
        self, body: OutboxBody, version: sequence.Version
    ) -> list[tuple[TopicSpec, OutgoingRecord]]:
        client, topic = self._client, DESTINATION.decode(body.destination).spec.name
        cancellation = delay_records.Cancellation.made_at(delay_records.time_of(body.attributes), version)
        id, source = body.attributes["id"], body.attributes["source"]
        records = delay_records.cancellation_record(topic, id, source, client.clock.stamp(), cancellation)
        return list(zip(await client.ensure(delay_records.DELAYS, delay_records.CANCELLATIONS), records, strict=True))

    async def _find_cancelled(
        self, delays: Sequence[tuple[OutboxRow, OutboxBody, sequence.Version]], batch: SendBatch
    ) -> set[int]:
        """The delays of which the engine cannot or will not say are refused, so that other events still leave."""
        staged = []
        for row, body, version in delays:
            try:
                topic = (self._topics.get(body.destination) or DESTINATION.decode(body.destination).spec).name
                staged.append(
                    StagedDelay(
                        topic, body.attributes["id"], delay_records.time_of(body.attributes), body.due or 0, version
                    )
                )
            except FormatError as error:
                batch.refuse(row, str(error))
        if not staged:
            return set()
        try:
            cancelled, doubtful = await self._cancellations.judge(staged)
        except DatabaseError:
            raise
        except TidingsError as error:
            await self._client.ping()
            for row, _, _ in delays:
                batch.refuse(row, f"cannot tell whether it has been cancelled: {error}")
            return set()
        for row, _, _ in delays:
            if row.id in doubtful:
                batch.refuse(row, doubtful[row.id])
        return cancelled

    async def _declare(self, stored: bytes, unusable: dict[bytes, str]) -> TopicSpec:
        """A topic that cannot be made is tried once for a shipment, and `unusable` keeps the reason."""
        if stored not in unusable:
            destination = DESTINATION.decode(stored)
            try:
                [spec] = await self._client.ensure(destination.spec)
                await self._client.compare_declaration(spec.name, destination.declaration)
                if offer := destination.offer():
                    await self._client.contracts.admit(spec.name, offer, destination.declaration)
                elif destination.declaration is not None:
                    await self._client.catalogue.put(DECLARATIONS, spec.name, destination.declaration)
            except TidingsError as error:
                await self._client.ping()
                unusable[stored] = str(error)
            else:
                self._topics[stored] = spec
                return spec
        raise ConfigurationError(unusable[stored])


def holds_entities(spec: TopicSpec) -> bool:
    return spec.compacted and not spec.name.startswith(limits.INTERNAL_PREFIX)
