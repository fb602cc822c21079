"""Stream administration."""

import re
from collections.abc import Sequence
from contextlib import suppress

import msgspec

from tidings._base.errors import ConfigurationError, EngineError, NotFound
from tidings._base.runtime.tasks import in_parts
from tidings.engines.nats import limits
from tidings.engines.nats.api import NO_STREAM, JetStreamApi, JetStreamError, Json
from tidings.engines.nats.consumers import get_message
from tidings.engines.nats.link import FORBIDDEN
from tidings.engines.nats.streams import Stream, partition_subjects, stream_name, with_retention

_NAME_IN_USE = 10058
_NOT_CLUSTERED = 10074
_NO_PEERS = 10005
_SUBJECTS_OVERLAP = 10065
_ATOMIC_SINCE = (2, 12)
_AT_ONCE = 16


class NatsTopics:
    """The operations that find, create, change and delete the streams of topics."""

    def __init__(self, api: JetStreamApi) -> None:
        self.known: dict[str, Stream] = {}  # As last seen.
        self._api = api
        self._replicas = int(api.address.options.get("replicas", 3))

    async def look_up(self, topic: str) -> Stream:
        info = await self.describe(stream_name(topic))
        if info is None:
            self.known.pop(topic, None)
            raise NotFound(f"there is no topic {topic!r}")
        stream = self.known[topic] = Stream.of(info)
        return stream

    async def domain(self) -> str:
        return self._api.address.options.get("domain") or (await self._api.open()).server_domain

    async def describe(self, name: str) -> Json | None:
        try:
            return await self._api.call(f"STREAM.INFO.{name}")
        except JetStreamError as error:
            if error.code == FORBIDDEN:
                raise ConfigurationError(str(error)) from None
            if error.code != NO_STREAM:
                raise
            return None

    async def every(self) -> list[Stream]:
        streams, missing = await self.listing()
        if missing:
            raise EngineError(f"the NATS streams {', '.join(missing)} are unavailable")
        return streams

    async def listing(self) -> tuple[list[Stream], list[str]]:
        """The streams of topics, and the names of those whose servers are away."""
        infos: list[Json] = []
        missing: list[str] = []
        prefix = stream_name(self._api.address.prefix)
        while True:
            page = await self._api.call("STREAM.LIST", {"offset": len(infos) + len(missing)})
            missing += page.get("missing") or []
            infos += page["streams"] or []
            if not (page["streams"] or page.get("missing")) or len(infos) + len(missing) >= page["total"]:
                break
        streams = []
        for info in infos:
            if re.fullmatch(f"{prefix}[A-Za-z0-9][A-Za-z0-9~_-]*", info["config"]["name"]):
                with suppress(ConfigurationError):  # Somebody else's work queue or bucket is no topic.
                    streams.append(Stream.of(info))
        return sorted(streams, key=lambda stream: stream.spec.name), [it for it in missing if it.startswith(prefix)]

    async def provide(self, configs: Sequence[Json]) -> list[Json]:
        """Describe each stream, after creating those that are missing."""
        if max_bytes := self._api.address.max_bytes:
            configs = [config | {"max_bytes": max_bytes} for config in configs]
        denials: dict[str, JetStreamError] = {}

        async def provide(config: Json) -> Json:
            try:
                return await self._provide(config)
            except JetStreamError as error:
                if error.code not in {FORBIDDEN, *limits.CREATION}:
                    raise
                denials[config["name"]] = error
                return {}

        infos = await in_parts(map(provide, configs), _AT_ONCE)
        if denials:
            denial = next(iter(denials.values()))
            denied = dict.fromkeys(msgspec.json.encode(it).decode() for it in configs if it["name"] in denials)
            raise ConfigurationError(
                f"{denial}. {'An' if denial.code == FORBIDDEN else 'Otherwise an'} operator must create these streams, "
                "with num_replicas 3 in a cluster (`nats stream add --config FILE`):\n" + "\n".join(denied)
            )
        return infos

    async def set_retention(self, topic: str, retention: float | None) -> None:
        stream = await self.look_up(topic)
        config = with_retention(stream.config, retention, stream.spec.compacted)
        await self._api.call(f"STREAM.UPDATE.{stream.name}", config)
        await self.look_up(topic)

    async def repartition(self, topic: str, partitions: int) -> None:
        before = await self.look_up(topic)
        if before.end > 1 or not before.native or before.spec.partitions == partitions:
            return
        subjects = partition_subjects(before.stem, partitions, before.spec.compacted)
        await self._api.call(f"STREAM.UPDATE.{before.name}", before.config | {"subjects": subjects})
        # Another client's first message may have come just before the update, on a subject that nobody would read.
        for subject in before.config["subjects"] if (await self.look_up(topic)).end > 1 else ():
            if subject not in subjects and await get_message(self._api, before.name, last_by_subj=subject):
                await self._api.call(f"STREAM.UPDATE.{before.name}", before.config)
                return

    async def delete(self, topic: str) -> None:
        stream = await self.look_up(topic)
        try:
            await self._api.call(f"STREAM.DELETE.{stream.name}")
        except JetStreamError as error:
            if error.code != NO_STREAM:
                raise
        self.known.pop(topic, None)

    async def _provide(self, config: Json) -> Json:
        name = config["name"]
        while (info := await self.describe(name)) is None:
            chosen = {"num_replicas": self._replicas}
            if (await self._api.open()).version >= _ATOMIC_SINCE:
                chosen["allow_atomic"] = True
            try:
                await self._api.call(f"STREAM.CREATE.{name}", config | chosen)
            except JetStreamError as error:
                if error.code == _NOT_CLUSTERED and "replicas" not in self._api.address.options:
                    self._replicas = 1
                elif error.code in (_NOT_CLUSTERED, _SUBJECTS_OVERLAP):
                    raise ConfigurationError(f"cannot create the stream {name}: {error}") from None
                elif error.code == _NO_PEERS:
                    raise EngineError(
                        f"cannot create the stream {name} with {self._replicas} replicas: {error}. "
                        "If the cluster has fewer servers, set the URL option replicas"
                    ) from None
                elif error.code != _NAME_IN_USE:
                    raise
        return info
