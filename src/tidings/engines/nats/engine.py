"""The NATS engine's operations."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Literal

from tidings._base.errors import EngineError, NotFound, PublishError
from tidings._base.model.log import OutgoingRecord, Record, TopicSpec
from tidings._base.runtime.backoff import Backoff
from tidings._base.runtime.tasks import Tasks
from tidings.engines.envelope import NATS_ENVELOPE
from tidings.engines.guarded import RawReader
from tidings.engines.hazards import CHECK_INTERVAL
from tidings.engines.interface import Engine, Settings, Size
from tidings.engines.leases import LeasedEngine, LeaseStore
from tidings.engines.nats import appender, consumers
from tidings.engines.nats.address import NatsAddress
from tidings.engines.nats.api import JetStreamApi, JetStreamError, Json
from tidings.engines.nats.inspector import StreamInspector
from tidings.engines.nats.internals import check_nats_py
from tidings.engines.nats.link import FORBIDDEN
from tidings.engines.nats.probe import probe
from tidings.engines.nats.reader import NatsReader
from tidings.engines.nats.records import NatsRecord
from tidings.engines.nats.store import NatsStore, leases_config, leases_name
from tidings.engines.nats.streams import Stream, check_usable, topic_config
from tidings.engines.nats.tombstones import TombstoneSweeper
from tidings.engines.nats.topics import NatsTopics
from tidings.engines.nats.update_lock import update_lock
from tidings.engines.prefix import with_prefix
from tidings.engines.truncation import Probe, ProbeRequest

_SWEEP_INTERVAL = 60.0
_PING_TIMEOUT = 3.0


async def connect(url: str, settings: Settings) -> Engine:
    check_nats_py()
    address = NatsAddress.parse(url)
    engine = NatsEngine(address, settings)
    try:
        await engine.open()
    except BaseException:
        await engine.close()
        raise
    return with_prefix(engine, address.prefix)


class NatsEngine(LeasedEngine):
    """The engine for NATS JetStream."""

    checks_reads = False
    progress_envelope = NATS_ENVELOPE

    def __init__(self, address: NatsAddress, settings: Settings) -> None:
        super().__init__(settings)
        self.description = f"NATS JetStream, {','.join(address.hosts)}"
        self._api = JetStreamApi(address, settings.timeout)
        self._topics = NatsTopics(self._api)
        self._tombstones = TombstoneSweeper(self._api, self._topics)
        self._inspector = StreamInspector(self._api, self._topics)
        self._prefix = address.prefix
        self._domain = ""
        self._leases_config: Json | None = None  # Once their stream is known to exist.
        self._tasks = Tasks()

    async def open(self) -> None:
        await self._api.open()
        self._domain = await self._topics.domain()
        if leases := await self._topics.describe(leases_name(self._prefix)):
            await self._admit_leases(leases)
        elif not self.settings.create:
            raise NotFound(f"Tidings has no streams in {self.description}")
        sweeping = "removing expired tombstones"
        self._tasks.keep_running(sweeping, lambda: Backoff(sweeping).every(_SWEEP_INTERVAL, self._sweep))
        checking, check = "checking the settings of streams", self._inspector.check_all
        self._tasks.keep_running(checking, lambda: Backoff(checking).every(CHECK_INTERVAL, check))

    async def ping(self) -> None:
        await self._api.open()
        await self._api.call("INFO", timeout=min(_PING_TIMEOUT, self.settings.timeout))

    async def reserve(self, *, groups: bool) -> None:
        # The stream of leases is left to `ensure`, whose error lists all that an operator must create.
        try:
            await super().reserve(groups=groups and self._leases_config is not None)
        except EngineError as error:  # A server that is full may just hang up.
            raise EngineError(f"{error}. A worker needs 2 connections: check the server's limit of them") from None

    async def ensure(self, topics: Sequence[TopicSpec]) -> list[TopicSpec]:
        # The leases come with the first topics, so that an operator is told of all that is missing at once.
        leases = [] if self._leases_config else [leases_config(self._prefix, self._domain)]
        infos = await self._topics.provide([topic_config(it, self._prefix, self._domain) for it in topics] + leases)
        if leases:
            await self._admit_leases(infos.pop())
        streams = [Stream.of(info) for info in infos]
        for stream, declared in zip(streams, topics, strict=True):
            await self._inspector.admit_topic(stream, declared)
        self._topics.known |= {stream.spec.name: stream for stream in streams}
        return [stream.spec for stream in streams]

    async def topics(self) -> list[TopicSpec]:
        return [stream.spec for stream in await self._topics.every()]

    async def listing(self) -> tuple[list[TopicSpec], dict[str, str]]:
        streams, missing = await self._topics.listing()
        reasons = {name.replace("~", "."): f"the NATS stream {name} is unavailable" for name in missing}
        return [stream.spec for stream in streams], reasons

    async def set_retention(self, topic: str, retention: float | None) -> None:
        async with update_lock(await self._lock_store(), topic):
            await self._topics.set_retention(topic, retention)

    async def repartition(self, topic: str, partitions: int) -> None:
        try:
            async with update_lock(await self._lock_store(), topic):
                await self._topics.repartition(topic, partitions)
        except JetStreamError as error:
            if error.code != FORBIDDEN:
                raise

    async def delete_topic(self, topic: str) -> None:
        await self._topics.delete(topic)

    async def tidy(self) -> None:
        streams, _ = await self._topics.listing()
        for stream in streams:
            with suppress(NotFound):
                await self._tombstones.sweep(stream)

    async def shred(self, topic: str, partition: int, secrets: Mapping[int, bytes]) -> str | None:
        stream = await self._topics.look_up(topic)
        for offset in secrets:
            await self._tombstones.remove(stream, offset, overwrite=True)
        return (
            "JetStream has overwritten the data key in its stream. In a cluster, each server's Raft log has it until "
            "the next snapshot, and a server that is away has it until it is back."
        )

    async def append(self, records: Sequence[OutgoingRecord]) -> list[int | PublishError]:
        return await appender.append(self._api, self._topics, records)

    def raw_reader(self, topic: str) -> RawReader:
        return NatsReader(self._api, self._topics, topic)

    async def probe(self, topic: str, requests: Mapping[int, ProbeRequest]) -> dict[int, Probe]:
        return await probe(self._api, self._topics, topic, requests)

    async def locate(self, topic: str, when: Literal["start", "end"] | float) -> list[int]:
        stream = await self._topics.look_up(topic)
        if isinstance(when, str):
            offset = stream.start if when == "start" else stream.end
        else:
            offset = await consumers.first_since(self._api, stream, when)
        return [offset] * stream.spec.partitions

    async def stored_times(self, topic: str, records: Sequence[tuple[int, Record]]) -> list[float | None]:
        # In whole microseconds, since `locate` would round a finer time, perhaps to just after its record.
        return [int(it.stamp) // 1000 / 1e6 if isinstance(it, NatsRecord) else None for _, it in records]

    async def count(self, topic: str, offsets: Mapping[int, int]) -> Size:
        return await consumers.count(self._api, await self._topics.look_up(topic), offsets)

    async def open_store(self) -> LeaseStore:
        api = JetStreamApi(self._api.address, self.settings.timeout)
        try:
            if (config := self._leases_config) is None:
                [info] = await NatsTopics(api).provide([leases_config(self._prefix, self._domain)])
                config = info["config"]
        except BaseException:
            await api.close()
            raise
        return NatsStore(api, config)

    async def close(self) -> None:
        await self._tasks.cancel()
        await super().close()
        await self._api.close()

    async def _lock_store(self) -> LeaseStore:
        """It borrows this engine's connection, so it is not to be closed."""
        await self.ensure([])
        assert self._leases_config
        return NatsStore(self._api, self._leases_config)

    async def _admit_leases(self, info: Json) -> None:
        check_usable(info["config"], keeps_latest=True)
        await self._inspector.admit_leases(info["config"])
        self._leases_config = info["config"]

    async def _sweep(self) -> None:
        for topic in [topic for topic, stream in self._topics.known.items() if stream.spec.compacted]:
            with suppress(NotFound):
                await self._tombstones.sweep(await self._topics.look_up(topic))
