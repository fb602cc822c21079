"""The Kafka engine's operations, each handed to the part that does it."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Literal

from tidings._base.errors import NotFound, PublishError
from tidings._base.model.log import OutgoingRecord, Record, TopicSpec
from tidings._base.runtime.single_flight import SingleFlight
from tidings._base.runtime.tasks import Tasks
from tidings.engines.envelope import KAFKA_ENVELOPE
from tidings.engines.guarded import GuardedEngine, RawReader
from tidings.engines.interface import Engine, GroupState, Membership, Settings, Size
from tidings.engines.kafka.address import KafkaAddress, parse
from tidings.engines.kafka.groups import GroupRuntime, KafkaMembership
from tidings.engines.kafka.key_segments import keep_ending_segments
from tidings.engines.kafka.log import KafkaLog
from tidings.engines.kafka.progress_topic import ProgressKeys, ProgressTopic
from tidings.engines.kafka.records import BinaryRecord, seconds_of
from tidings.engines.kafka.topic_settings import ERASED_KEY_DAYS
from tidings.engines.prefix import with_prefix


async def connect(url: str, settings: Settings) -> Engine:
    address = parse(url)
    engine = KafkaEngine(address, address.fit(settings))
    try:
        await engine.greet()
    except BaseException:
        await engine.close()
        raise
    return with_prefix(engine, address.prefix)


class KafkaEngine(GuardedEngine):
    """The engine for Apache Kafka."""

    checks_reads = False

    def __init__(self, address: KafkaAddress, settings: Settings) -> None:
        super().__init__(settings)
        self.description = f"Kafka, {address.hosts}"
        self._address = address
        self._log = KafkaLog(address, settings.timeout)
        self._progress_topic = ProgressTopic(self._log)
        self._groups: GroupRuntime | None = None
        self._starting_groups = SingleFlight()
        self._tasks = Tasks()

    async def greet(self) -> None:
        await self._log.admin.greet()
        self._tasks.keep_running("checking the settings of topics", self._log.topics.watch)
        self._tasks.keep_running("ending the segments of data keys", lambda: keep_ending_segments(self._log))

    async def ping(self) -> None:
        await self._log.admin.ping()

    async def ensure(self, topics: Sequence[TopicSpec]) -> list[TopicSpec]:
        return await self._log.topics.ensure(topics)

    async def topics(self) -> list[TopicSpec]:
        return await self._log.topics.visible()

    async def set_retention(self, topic: str, retention: float | None) -> None:
        await self._log.topics.set_retention(topic, retention)

    async def repartition(self, topic: str, partitions: int) -> None:
        await self._log.topics.grow(topic, partitions)

    async def delete_topic(self, topic: str) -> None:
        await self._log.delete_topic(topic)

    async def tidy(self) -> None:
        await self._log.topics.tidy()

    async def shred(self, topic: str, partition: int, secrets: Mapping[int, bytes]) -> str | None:
        return (
            f"Kafka keeps the data key until it compacts {topic}. That is due within {ERASED_KEY_DAYS} days, "
            "as long as some process of Tidings stays connected."
        )

    async def append(self, records: Sequence[OutgoingRecord]) -> list[int | PublishError]:
        return await self._log.appender.append(records)

    def raw_reader(self, topic: str) -> RawReader:
        return self._log.reader(topic)

    async def locate(self, topic: str, when: Literal["start", "end"] | float) -> list[int]:
        return await self._log.offsets.locate(topic, when)

    async def stored_times(self, topic: str, records: Sequence[tuple[int, Record]]) -> list[float | None]:
        return [seconds_of(it.timestamp) if isinstance(it, BinaryRecord) else None for _, it in records]

    async def count(self, topic: str, offsets: Mapping[int, int]) -> Size:
        return await self._log.count(topic, offsets)

    async def join(self, group: str, topic: str) -> Membership:
        await self._log.identify(topic)
        if self._groups is None:
            await self._starting_groups.join(None, lambda: self.ensure([self._log.topics.progress]))
            self._groups = self._groups or GroupRuntime(self._address, self.settings)
        return KafkaMembership(self._groups, group, topic)

    async def stored_group(self, group: str, topic: str) -> GroupState:
        try:
            identity = await self._log.identify(topic)
        except NotFound:
            return GroupState([], {}, {})
        members = await self._log.coordinators.members(group)
        owners = {number: name for name, assigned in members.items() for number in assigned.get(topic, ())}
        keys = ProgressKeys(group, topic, identity.id)
        loaded = await self._progress_topic.load(keys, range(identity.partitions), taking_over=False)
        progress = {number: KAFKA_ENVELOPE.unwrap(left.progress) for number, left in loaded.items() if left.progress}
        return GroupState(sorted(members), owners, progress)

    async def delete_group(self, group: str, topic: str) -> None:
        await self._log.coordinators.delete(group)
        await self._progress_topic.erase(ProgressKeys(group, topic))

    async def close(self) -> None:
        groups, self._groups = self._groups, None
        if not self._log.clients.forked:
            await self._tasks.cancel()
            await self._starting_groups.cancel()
            await self._progress_topic.close()
            await asyncio.gather(self._log.close(), *([groups.close()] if groups else []))
