"""Connection: an open engine, with its publisher and its catalogue."""

import itertools
import logging
import random
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, Self, TypeVar, cast

from tidings._base import limits
from tidings._base.errors import ConfigurationError, EngineError, EngineMoved, InvalidEvent, PublishError
from tidings._base.model.delays import DELAYS, delayed_record
from tidings._base.model.keys import partition_of
from tidings._base.model.log import OutgoingRecord, TopicSpec
from tidings._base.model.outgoing_records import stamp
from tidings._base.model.topic import DEFAULT_PARTITIONS, InternalTopic, Topic
from tidings._base.runtime.backoff import Backoff
from tidings._base.runtime.clock import Clock
from tidings._base.runtime.component import Component, all_idle
from tidings._base.runtime.single_flight import CallOrder, SingleFlight
from tidings._base.runtime.tasks import Tasks, in_parts
from tidings._core.catalogue.catalogue import CATALOGUE, DECLARATIONS, Catalogue, TopicDeclaration
from tidings._core.catalogue.contracts import Contracts
from tidings._core.catalogue.declarations import MismatchWarnings, declaration_of, offer_of
from tidings._core.catalogue.delay_announcer import DelayAnnouncer
from tidings._core.catalogue.partition_counts import PartitionCounts
from tidings._core.catalogue.seals import Seals
from tidings._core.client.publisher import APPEND_BYTES, APPEND_RECORDS, Publisher, weight
from tidings._core.packing.blobs import Blobs
from tidings._core.packing.data_keys import Eraser
from tidings._core.packing.packer import Packer
from tidings.engines import open_engine
from tidings.engines.interface import Engine, Settings

log = logging.getLogger("tidings.client")

_DELAYS = InternalTopic.of(DELAYS)
# Of the Topic objects of one name, for a program that makes one for each publish.
_MOST_REMEMBERED = 16


@dataclass(frozen=True)
class ConnectionSettings:
    """The settings with which an app opens a connection."""

    url: str = field(repr=False)
    source: str  # Of the events published through the connection.
    settings: Settings = field(default_factory=Settings)
    grace: float = 25.0
    clock: Clock = field(default_factory=Clock)
    stampers: Sequence[Callable[[OutgoingRecord], None]] = ()
    erasers: Sequence[Eraser] = ()
    harness: str = ""  # The name of the test harness whose throwaway engine this is.
    blobs: str | None = None  # The URL of the blob store.
    looks_up_blobs: bool = False  # With no store of its own, it reads from those that the catalogue names.
    ignores_seals: bool = False  # It is the connection of a move.

    def stamped(self, record: OutgoingRecord) -> OutgoingRecord:
        """Each event that an app sends, delays or puts in an outbox passes here once."""
        for stamper in self.stampers:
            stamper(record)
        return record


class Shared(Protocol):
    """An object of which a connection has one, from `Connection.share`."""

    def __init__(self, connection: "Connection") -> None: ...

    async def close(self) -> None: ...


S = TypeVar("S", bound=Shared)

# What is left to do on the event loop, of an append that another thread has begun.
Remainder = Callable[["Connection"], Coroutine[Any, Any, int]]


class Connection:
    """An open engine, and all that its users share. It belongs to the event loop that opened it."""

    def __init__(self, engine: Engine, setup: ConnectionSettings) -> None:
        self.engine = engine
        self.setup = setup
        self.source = setup.source
        self.clock = setup.clock
        self.grace = setup.grace
        self.stamped = setup.stamped
        self.catalogue = Catalogue(engine, self.write)
        self.contracts = Contracts(self.catalogue, setup.clock, self.ensure)
        self.partition_counts = PartitionCounts(engine, self.catalogue)
        self.has_blobs = setup.blobs is not None
        blobs = Blobs(
            engine,
            self.catalogue,
            self.write_many,
            setup.clock,
            setup.settings.timeout,
            setup.blobs,
            setup.looks_up_blobs,
        )
        self.packer = Packer(engine, self.catalogue, self.write_many, blobs)
        self.warnings = MismatchWarnings()
        self.components: list[Component] = []  # Its workers, and the objects that features share.
        self.failure_listeners: set[Callable[[BaseException], None]] = set()  # One for each worker.
        self.seals = Seals(engine, self.catalogue, setup.settings.timeout, ignored=setup.ignores_seals)
        self.seals.on_engine_sealed, self.seals.on_repartitioned = self._stop_workers, self.forget
        self._publisher = Publisher(self.seals.append, setup.settings.timeout)
        self._spread = itertools.count(random.randrange(1 << 20))  # Deals out the events that have no key.
        self._specs: dict[str, TopicSpec] = {}  # Those whose partitions are settled.
        self._readable: dict[str, TopicSpec] = {}  # Those that exist, and may yet get other partitions.
        self._declared: dict[str, set[Topic[Any]]] = {}  # Two of one name may differ in type, so each is checked.
        self._shared: dict[type[Shared], Shared] = {}
        self._declaring = SingleFlight()
        self._order = CallOrder()  # Of the publishes that wait for that, by the topic's name.
        self._tasks = Tasks(self.fail)
        self._announcer = DelayAnnouncer(self.catalogue, self.source, self.contracts.shared)
        self.catalogue.on_topic_deleted.add(lambda topic: self._tasks.start(self.on_topic_deleted(topic)))
        self.catalogue.on_reload.add(self._declared.clear)
        self.catalogue.on_reload.add(self._restore_announcements)

    @classmethod
    async def open(cls, setup: ConnectionSettings) -> Self:
        return cls(await open_engine(setup.url, setup.settings), setup)

    async def close(self) -> None:
        try:
            while self._shared:  # In the order of their making. One may make another until it is closed.
                await self._shared.pop(next(iter(self._shared))).close()
            await self._order.wait()
            await self.packer.close()
            await self._declaring.cancel()
            await self._tasks.wait()
            await self.contracts.close()
            await self._publisher.close()
            await self.catalogue.close()
        finally:
            await self.engine.close()

    def share(self, kind: type[S]) -> S:
        """This connection's one object of that class, which is made on first use and closed with it."""
        if kind not in self._shared:
            self._shared[kind] = kind(self)
        return cast(S, self._shared[kind])

    def fail(self, error: BaseException) -> None:
        """Report an error in the background that nothing can mend. Its workers stop, and raise it."""
        if not self.failure_listeners:
            log.error("a background task stopped on an error", exc_info=error)
        for listener in list(self.failure_listeners):
            listener(error)

    def _stop_workers(self, error: EngineMoved) -> None:
        if self.failure_listeners:
            self.fail(error)

    async def is_idle(self) -> bool:
        return await all_idle(self.components)

    async def on_topic_deleted(self, topic: str) -> None:
        """Have every feature that is open or running here drop what it keeps about the topic."""
        self.forget(topic)
        for component in list(self.components):
            await self._tell_of_deletion(component, topic)

    def _restore_announcements(self) -> None:
        self._tasks.start(self._announcer.restore())

    async def _tell_of_deletion(self, component: Component, topic: str) -> None:
        outage = Backoff(f"dropping what was kept about the deleted topic {topic!r}")
        await outage.keep_trying(lambda: component.on_topic_deleted(topic), lambda: component in self.components)

    async def ensure(self, *declared: Topic[Any] | TopicSpec) -> list[TopicSpec]:
        """The topics as they really are, after creating any that are missing. Their partitions do not change again."""
        wanted = [_wanted(each) for each in declared]
        found = {spec.name: self._specs[spec.name] for spec, _ in wanted if spec.name in self._specs}
        if unknown := {spec.name: (spec, stated) for spec, stated in wanted if spec.name not in found}:
            specs = {name: spec for name, (spec, _) in unknown.items()}
            if CATALOGUE.name not in self._specs and not all(map(_is_internal, specs)):
                specs[CATALOGUE.name] = CATALOGUE

            async def settle(actual: TopicSpec) -> None:
                spec, stated = unknown[actual.name]
                actual = await self.partition_counts.settle(actual, spec.partitions if stated else None)
                found[actual.name] = self._specs[actual.name] = actual

            existing = await self.engine.ensure([*specs.values()])
            # Tidings' own come first, since settling the others uses the catalogue.
            for actual in existing:
                if _is_internal(actual.name):
                    found[actual.name] = self._specs[actual.name] = actual
            await in_parts(settle(actual) for actual in existing if not _is_internal(actual.name))
        for spec, stated in wanted:
            if spec != found[spec.name]:
                self.warnings.compare_settings(spec, found[spec.name], stated)
        return [found[spec.name] for spec, _ in wanted]

    async def ensure_readable(self, *declared: Topic[Any] | TopicSpec) -> None:
        """Like `ensure`, for one who only reads. A Topic that states no partitions leaves them to its publisher."""
        topics = [each for each in declared if isinstance(each, Topic)]
        lasting = {it.name for it in topics if it.states_partitions or it.internal} | self._specs.keys()
        unstated = [topic for topic in topics if topic.name not in lasting]
        # Where one topic is declared twice, the last declaration creates it, so that is one which states partitions.
        others = sorted(
            (it for it in declared if not isinstance(it, Topic) or it.name in lasting),
            key=lambda each: _wanted(each)[1],
        )
        if unknown := list({it.name: it.spec for it in unstated if it.name not in self._readable}.values()):
            try:
                await self.ensure(CATALOGUE)
            except ConfigurationError:
                await self.ensure(*declared)  # Its refusal lists all that is missing.
            rest = {spec.name: spec for spec, _ in map(_wanted, others) if spec.name not in self._specs}
            created = await self.partition_counts.create_provisionally(unknown, list(rest.values()))
            self._readable |= {spec.name: spec for spec in created[: len(unknown)]}
        for topic in unstated:
            if actual := self._readable.get(topic.name):
                self.warnings.compare_settings(topic.spec, actual, states_partitions=False)
        await self.ensure(*others)
        for topic in topics:
            if topic.erasable:
                await self.packer.make_erasable(topic.name)

    async def compare_declaration(self, topic: str, ours: TopicDeclaration | None) -> None:
        """Warn if a publisher's key or subject is not the one in the catalogue, which it is about to replace."""
        if ours and (ours.key or ours.subject):
            await self.catalogue.refresh()
            self.warnings.compare_fields(topic, ours, self.catalogue.get(DECLARATIONS, topic))

    def forget(self, topic: str) -> None:
        """Look the topic up again before its next use, since it may have been deleted."""
        self._specs.pop(topic, None)
        self._readable.pop(topic, None)
        self._declared.pop(topic, None)
        self.contracts.forget(topic)

    async def publish(self, topic: Topic[Any], record: OutgoingRecord) -> int:
        """Store the record and return its offset. Raises PublishError."""
        return await self.append(self.prepared(topic) or await self.prepare(topic), self.stamped(record))

    async def publish_many(self, topic: Topic[Any], records: Iterable[OutgoingRecord]) -> None:
        await self.append_many(
            await self.prepare(topic), map(self.stamped, records) if self.setup.stampers else records
        )

    async def prepare_delays(self, topic: Topic[Any]) -> tuple[TopicSpec, TopicSpec]:
        """The topic, and the one in which its delayed events wait, as they really are."""
        return await self.prepare(topic), await self.prepare(_DELAYS)

    async def write(self, declared: TopicSpec, key: bytes | None, value: bytes | None, partition: int = -1) -> int:
        """Store a record in one of Tidings' own topics, and return its offset."""
        [spec] = await self.ensure(declared)
        return await self.append(spec, self.internal_record(spec, key, value, partition))

    async def write_many(
        self, declared: TopicSpec, entries: Iterable[tuple[bytes | None, bytes | None]], partition: int = -1
    ) -> None:
        """Like `write`, for any number of keys and values, in order."""
        [spec] = await self.ensure(declared)
        await self.append_many(spec, (self.internal_record(spec, *entry, partition) for entry in entries))

    def internal_record(
        self, spec: TopicSpec, key: bytes | None, value: bytes | None, partition: int = -1
    ) -> OutgoingRecord:
        envelope = stamp(self.source, spec.name, self.clock.now())
        envelope["datacontenttype"] = "application/octet-stream"
        return OutgoingRecord(spec.name, key, value, envelope, partition)

    async def append(self, spec: TopicSpec, record: OutgoingRecord) -> int:
        """Like `publish`, for a topic as it really is."""
        self._assign(spec, record)
        is_direct = spec.name != DELAYS.name and not self.packer.concerns(record)
        [result] = await (self._publisher.submit([record]) if is_direct else self.submit([(spec, record)]))
        if isinstance(result, PublishError):
            raise self._failure(record, result)
        return result

    def append_now(self, spec: TopicSpec, record: OutgoingRecord) -> Remainder | None:
        """As much of `append` as the engine can do on the caller's thread, which may be any. None if that is all."""
        counts = self.seals.counts
        self._assign(spec, record)
        is_plain = self.seals.are_clear(counts) and not self.packer.concerns(record)
        if not is_plain or (result := self._publisher.append_now(record, self.engine.append_now)) is None:
            return lambda connection: connection.append(spec, record)

        async def confirm(connection: Connection) -> int:
            [checked] = await connection.seals.check([record], [result], counts)
            if isinstance(checked, PublishError):
                raise connection._failure(record, checked)
            return checked

        return None if isinstance(result, int) and self.seals.are_clear(counts) else confirm

    def _failure(self, record: OutgoingRecord, error: PublishError) -> PublishError:
        self.forget(record.topic)
        reason = f"cannot publish to {record.topic!r}: {error.reason}"
        return PublishError(reason, error.maybe_stored, record.attributes["id"])

    async def append_many(
        self, spec: TopicSpec, records: Iterable[OutgoingRecord], delay: tuple[TopicSpec, float] | None = None
    ) -> None:
        """Store any number of records in order, a part at a time. An error says how many were stored before it.

        `delay` is the topic in which they are to wait, and when they are due.
        """
        stored = 0
        try:
            for part in _parts(records):
                results = await (self._delay(spec, part, *delay) if delay else self.submit([(spec, it) for it in part]))
                if errors := [result for result in results if isinstance(result, PublishError)]:
                    self.forget(spec.name)
                    some = stored > 0 or len(errors) < len(part) or any(error.maybe_stored for error in errors)
                    after = f" after its first {stored} events" if stored else ""
                    raise PublishError(f"cannot publish a batch to {spec.name!r}{after}: {errors[0].reason}", some)
                stored += len(part)
        except InvalidEvent as error:
            raise InvalidEvent(f"{error} (the first {stored} events were stored, and no others)") from error.__cause__

    async def submit(self, records: Sequence[tuple[TopicSpec, OutgoingRecord]]) -> list[int | PublishError]:
        """Store up to one append's worth of records, of any topics, and return the offset or the error of each."""
        for spec, record in records:
            self._assign(spec, record)
        if delayed := [record for spec, record in records if spec.name == DELAYS.name]:
            try:
                await self._announcer.announce(delayed)
            except (EngineError, EngineMoved) as error:
                return [PublishError(error.reason if isinstance(error, PublishError) else str(error))] * len(records)
        outgoing = [record for _, record in records]
        if first := next(filter(self.packer.concerns, outgoing), None):
            try:
                outgoing = await self.packer.pack(first.topic, outgoing)
            except PublishError as error:
                return [error] * len(records)
        return await self._publisher.submit(outgoing)

    async def _delay(
        self, spec: TopicSpec, records: list[OutgoingRecord], delays: TopicSpec, due: float
    ) -> list[int | PublishError]:
        try:
            records = await self.packer.pack(spec.name, records)
        except PublishError as error:
            return [error] * len(records)
        return await self.submit([(delays, delayed_record(record, spec, due)) for record in records])

    def _assign(self, spec: TopicSpec, record: OutgoingRecord) -> None:
        key, partitions = record.key, spec.partitions
        if key is None and spec.compacted:
            raise InvalidEvent(f"topic {spec.name!r} is compacted, so each of its events needs a key")
        if spec.name in self.seals.counts:  # The spec, or a partition from an earlier try, may be out of date.
            record.partition, partitions = -1, self.seals.partitions(spec)
        if record.partition < 0:
            record.partition = next(self._spread) % partitions if key is None else partition_of(key, partitions)

    def prepared(self, topic: Topic[Any]) -> TopicSpec | None:
        """What `prepare` would return, if it would not wait. Safe on any thread."""
        is_ready = topic in self._declared.get(topic.name, ()) and topic.name not in self._order.busy
        return self._specs.get(topic.name) if is_ready else None

    async def prepare(self, topic: Topic[Any]) -> TopicSpec:
        """The topic as it really is. Publishes that meet at its first use share the wait, and keep their order."""
        if spec := self.prepared(topic):
            return spec
        async with self._order.keep(topic.name):
            if topic in self._declared.get(topic.name, ()):
                return self._specs[topic.name]
            try:
                return await self._declaring.join(topic, lambda: self._declare(topic))
            except (EngineError, EngineMoved) as error:
                failure = error.reason if isinstance(error, PublishError) else error
                reason = self.seals.refusal(topic.name) or failure  # A repartition deletes its topic for a moment.
                raise PublishError(f"cannot publish to {topic.name!r}: {reason}") from None

    async def _declare(self, topic: Topic[Any]) -> TopicSpec:
        topic.prepare()
        # A program may make a Topic for each publish, so equal ones share the look-up.
        spec, _ = await self._declaring.join(_wanted(topic), lambda: self.ensure(topic, CATALOGUE))
        if not topic.internal:
            offer = offer_of(self.source, topic.codec, topic.may_break)
            await self.compare_declaration(topic.name, declaration := declaration_of(topic))
            await self.contracts.admit(topic.name, offer, declaration)
        if topic.erasable:
            await self.packer.make_erasable(topic.name)
        if topic.name in self._specs:  # It may have been forgotten meanwhile.
            known = self._declared.get(topic.name, set())
            self._declared[topic.name] = {topic, *(known if len(known) < _MOST_REMEMBERED else ())}
        return spec


def _is_internal(topic: str) -> bool:
    return topic.startswith(limits.INTERNAL_PREFIX)


def _wanted(declared: Topic[Any] | TopicSpec) -> tuple[TopicSpec, bool]:
    """The topic's settings, and whether a user has stated its partitions. A stored spec tells that by their number."""
    if isinstance(declared, TopicSpec):
        return declared, declared.partitions != DEFAULT_PARTITIONS and not _is_internal(declared.name)
    return declared.spec, declared.states_partitions and not declared.internal


def _parts(records: Iterable[OutgoingRecord]) -> Iterator[list[OutgoingRecord]]:
    part: list[OutgoingRecord] = []
    size = 0
    for record in records:
        size += (added := weight(record))
        if part and (len(part) == APPEND_RECORDS or size > APPEND_BYTES):
            yield part
            part, size = [], added
        part.append(record)
    if part:
        yield part
