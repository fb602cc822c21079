"""Client: what a feature can do with an open engine."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, Protocol, TypeVar, cast

from tidings._base.errors import ConfigurationError, EngineError, NotFound, PublishError
from tidings._base.limits import INTERNAL_PREFIX
from tidings._base.model.durations import Duration
from tidings._base.model.log import Batch, OutgoingRecord, Record, TopicSpec
from tidings._base.model.marks import Mark
from tidings._base.model.outgoing_records import Attributes
from tidings._base.model.topic import Topic
from tidings._base.runtime.component import Component
from tidings._base.runtime.tasks import Tasks
from tidings._core.catalogue.catalogue import REGISTRATIONS, TopicDeclaration
from tidings._core.catalogue.lineage import LINEAGE, Hop, Spans, spans_after
from tidings._core.catalogue.replays import Replays
from tidings._core.catalogue.seals import SEALS, topic_seal
from tidings._core.catalogue.times import locate_time
from tidings._core.client import writes
from tidings._core.client.bridge import LoopBridge
from tidings._core.client.connection import Connection
from tidings._core.client.election import ELECTIONS, election_group
from tidings._core.client.identity import engine_has_name, identify_engine, name_engine
from tidings._core.dead_letters.decisions import LetterHistory, letter_history
from tidings._core.log import readers
from tidings._core.log.mailbox import Mailbox
from tidings._core.log.replica import Replica, ReplicaState
from tidings._core.worker.hold_store import inspect_group
from tidings._core.worker.registration import RegisteredSubscription
from tidings.engines.interface import GroupState, Reader, Size

T = TypeVar("T")
S = TypeVar("S", bound=ReplicaState)
C = TypeVar("C", bound=Component)


class _HasConnection(Protocol):
    """An `Admin`, which this package cannot import."""

    connection: Connection


class Client:
    """An open engine, from `Worker.client`, `AppCore.client()` or `Client.of(admin)`.

    It belongs to the event loop that opened it. Its methods raise EngineError while the engine is away.
    """

    def __init__(self, connection: Connection) -> None:
        self.source = connection.source  # The app's name.
        self.clock = connection.clock  # A harness moves it, so use it for whatever is due at a time.
        self.grace = connection.grace
        self.description = connection.engine.description  # Of the engine, for people and without secrets.
        self.catalogue = connection.catalogue
        self.contracts = connection.contracts
        self.packer = connection.packer
        self.has_blobs = connection.has_blobs
        self.bridge = LoopBridge()
        self._connection = connection
        self._engine = connection.engine
        self._shared: dict[object, Component] = {}
        self._tasks = Tasks(connection.fail)

    @staticmethod
    def of(admin: _HasConnection) -> "Client":
        """The client behind an `Admin`, for listings that have no app."""
        return admin.connection.share(Client)

    # Life cycle

    def share(self, kind: Callable[["Client"], C]) -> C:
        """This client's one object of that class. It is made on first use, as `kind(client)`, and closed with it."""
        if kind not in self._shared:
            self._shared[kind] = component = kind(self)
            self._connection.components.append(component)
        return cast(C, self._shared[kind])

    def keep_running(self, activity: str, work: Callable[[], Awaitable[object]]) -> None:
        """Run work until the client closes, and start it again if it raises. `activity` follows "failed at"."""
        self._tasks.keep_running(activity, work)

    def fail(self, error: BaseException) -> None:
        """Report an error in the background that nothing can mend. The app's workers stop, and raise it."""
        self._connection.fail(error)

    async def close(self) -> None:
        """Called as the app closes."""
        await self.bridge.close()
        await self._tasks.cancel()
        while self._shared:  # In the order of their making. One may make another until it is closed.
            component = self._shared.pop(next(iter(self._shared)))
            self._connection.components.remove(component)
            await component.close()

    async def ping(self) -> None:
        """Raises EngineError unless the engine answers."""
        await self._engine.ping()

    async def answers(self) -> bool:
        """Whether the engine answers a ping in good time."""
        try:
            async with asyncio.timeout(2):
                await self.ping()
        except (EngineError, ConfigurationError, TimeoutError):
            return False
        return True

    # Topics

    async def ensure(self, *topics: Topic[Any] | TopicSpec) -> list[TopicSpec]:
        """The topics as they really are, after creating any that are missing."""
        return await self._connection.ensure(*topics)

    async def ensure_readable(self, *topics: Topic[Any] | TopicSpec) -> None:
        """Like `ensure`, for a reader. A Topic that states no partitions leaves them to its publisher."""
        await self._connection.ensure_readable(*topics)

    async def topics(self) -> list[TopicSpec]:
        return await self._engine.topics()

    def forget(self, topic: str) -> None:
        """Look the topic up again before its next use, since it may have been deleted."""
        self._connection.forget(topic)

    async def compare_declaration(self, topic: str, ours: TopicDeclaration | None) -> None:
        """Warn if a publisher's key or subject is not the one in the catalogue."""
        await self._connection.compare_declaration(topic, ours)

    # Writing. All of these raise PublishError if the engine does not confirm.

    async def publish(
        self,
        topic: Topic[T],
        event: T,
        *,
        id: str | None = None,
        attributes: Attributes | None = None,
        delay: Duration | None = None,
        replace: bool = False,
    ) -> str:
        """As `App.publish`."""
        return await writes.publish(self._connection, topic, event, id, attributes, delay, replace)

    async def publish_record(self, topic: Topic[Any], record: OutgoingRecord) -> int:
        """Publish an event that is encoded already, and return its offset."""
        return await self._connection.publish(topic, record)

    async def publish_records(self, topic: Topic[Any], records: Iterable[OutgoingRecord]) -> None:
        """Store records that are already encoded, in order. The topic is created and declared on its first use."""
        await self._connection.publish_many(topic, records)

    async def write(self, topic: TopicSpec, key: bytes | None, value: bytes | None, partition: int = -1) -> int:
        """Store bytes in a feature's own topic, which is created if need be, and return their offset."""
        return await self._connection.write(topic, key, value, partition)

    async def write_many(
        self, topic: TopicSpec, entries: Iterable[tuple[bytes | None, bytes | None]], partition: int = -1
    ) -> None:
        """Like `write`, for any number of keys and values, in order."""
        await self._connection.write_many(topic, entries, partition)

    async def append(self, records: Sequence[tuple[TopicSpec, OutgoingRecord]]) -> list[int | PublishError]:
        """Store one append's worth of records as they are, in topics from `ensure`. Returns each offset or error."""
        return await self._connection.submit(records)

    async def append_many(self, topic: TopicSpec, records: Iterable[OutgoingRecord]) -> None:
        """Store any number of records as they are, in order, in a topic from `ensure`."""
        await self._connection.append_many(topic, records)

    # Reading. Use the generators and readers with `contextlib.aclosing`.

    async def locate(self, topic: str, when: Literal["start", "end"] | float) -> list[int]:
        """Each partition's offset at its start, its end or a Unix time. Raises NotFound if there is no such topic."""
        return await self._engine.locate(topic, when)

    async def locate_since(self, topic: str, since: float) -> list[int]:
        """Like `locate`, for a time that a user gives. Events that were moved here count by their own times."""
        await self.catalogue.refresh()
        return await locate_time(self._engine, self.catalogue, topic, since)

    async def count(self, topic: str, offsets: Mapping[int, int]) -> Size:
        """How much lies at or after these offsets, by partition."""
        return await self._engine.count(topic, offsets)

    async def marks(self, topic: str, positions: Mapping[int, int]) -> dict[int, Mark]:
        """A mark for each of these offsets, by partition, as if all before it had just been read."""
        return await self._engine.marks(topic, positions)

    async def find_rewinds(self, topic: str, marks: Mapping[int, Mark]) -> dict[int, int]:
        """For each partition that no longer has what its mark stands for, an offset below which it is unchanged."""
        return await self._engine.find_rewinds(topic, marks)

    def scan(self, topic: str, starts: Mapping[int, int], ends: Sequence[int] | None = None) -> AsyncGenerator[Batch]:
        """The batches of these partitions, from these offsets to the present end, or to `ends`."""
        return readers.scan(self._engine, topic, starts, ends)

    def tail(self, topic: str, starts: Mapping[int, int]) -> AsyncGenerator[Batch]:
        """The batches of these partitions from these offsets, for ever and through outages."""
        return readers.tail(self._engine, topic, starts)

    def reader(self, topic: str) -> Reader:
        """A new reader of the topic, outside any group. The caller closes it."""
        return self._engine.reader(topic)

    def replica(self, topic: str, new_state: Callable[[], S], **options: Any) -> Replica[S]:
        """A copy of the topic in a state of yours, which you must close. `Replica` explains the options."""
        if not topic.startswith(INTERNAL_PREFIX):
            options.setdefault("deletions", self.catalogue)
        return Replica(self._engine, topic, new_state, **options)

    def mailbox(self, topic: TopicSpec) -> Mailbox:
        """This process's share of a topic of replies or other messages, which you must close."""
        return Mailbox(self._engine, topic, self.ensure)

    async def batch_at(self, topic: str, partition: int, offset: int) -> Batch | None:
        """The first batch from that offset, or None if the partition ends before it."""
        return await readers.batch_at(self._engine, topic, partition, offset)

    async def record_at(self, topic: str, partition: int, offset: int) -> Record | None:
        """The first record at or after that offset."""
        return await readers.record_at(self._engine, topic, partition, offset)

    async def records_at(self, topic: str, places: Iterable[tuple[int, int]]) -> dict[tuple[int, int], Record]:
        """The first record at or after each (partition, offset) that has one."""
        return await readers.records_at(self._engine, topic, places)

    # Groups

    async def group(self, subscription: str, topic: str) -> GroupState:
        """A subscription's workers and saved progress, as they are now."""
        return await inspect_group(self._connection, subscription, topic)

    async def election(self, name: str, topic: TopicSpec = ELECTIONS) -> GroupState:
        """The candidates of an election. Its leader owns partition 0, whose progress is what `Term.save` stored."""
        return await self._engine.inspect(election_group(name), topic.name)

    async def registered(self, subscription: str) -> RegisteredSubscription | None:
        """The subscription as the catalogue's copy has it."""
        entry = self.catalogue.get(REGISTRATIONS, subscription)
        return await RegisteredSubscription.of(self._connection, subscription, entry) if entry else None

    def latest_replay(self, subscription: str) -> int:
        """A number that rises with each of its replays, by the catalogue's copy. It is 0 before the first."""
        replay = Replays(self.catalogue, subscription).merged()
        return replay.epoch if replay else 0

    async def lineage(self, topic: str) -> list[Hop]:
        """The topic's moves so far. Raises EngineError while it is being repartitioned."""
        with suppress(NotFound):
            await self.catalogue.refresh()
        if (seal := self.catalogue.get(SEALS, topic_seal(topic))) and seal.closed:
            raise EngineError(seal.reason)
        return self.catalogue.get(LINEAGE, topic) or []

    async def spans_after(self, topic: str, hop: Hop, before: Sequence[Spans]) -> list[Spans]:
        """Where the events that lay in these spans of offsets before a move lie now."""
        return await spans_after(self._engine, topic, hop, before)

    async def letter_history(self, subscription: RegisteredSubscription) -> LetterHistory:
        """Its dead letters, and the redrives and discards of earlier ones."""
        return await letter_history(self._connection, subscription)

    # The engine's identity, which is the same whatever URL reaches it.

    async def identify_engine(self) -> str:
        """The engine's name, which is the same whatever URL reaches it. It gets one now if it has none."""
        return await identify_engine(self._connection)

    def engine_has_name(self, name: str) -> bool:
        """Call this with the catalogue up to date."""
        return engine_has_name(self._connection, name)

    async def name_engine(self, name: str) -> None:
        """Have the engine answer to this name too, as when its catalogue has lost it."""
        await name_engine(self._connection, name)
