"""How a TopicSpec maps to Kafka's settings, and the check of the settings that a topic really has."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tidings._base.limits import DATA_KEYS_TOPIC
from tidings._base.model.log import TopicSpec
from tidings.engines.hazards import Hazard
from tidings.engines.kafka.address import KafkaAddress

SEGMENT_SECONDS = 4 * 3600
ERASED_KEY_DAYS = 7

# Tombstones have no setting for "keep". This one, 701 days, stands for it, since Confluent Cloud takes no more.
_LONGEST_TOMBSTONES_MS = 60_566_400_000
# Release 0.1.0 gave tombstones this. A much larger number would overflow when the broker adds the time to it.
_FOR_EVER_MS = 1000 * 365 * 86400 * 1000
_COMPACTED = {
    "cleanup.policy": "compact",
    "retention.ms": "-1",  # It counts only if somebody adds "delete" to the policy.
    "min.compaction.lag.ms": "60000",  # Subscriptions that keep up see every change of an entity.
    # The newest segment is never compacted, and every scan must read it.
    "segment.bytes": str(64 * 1024 * 1024),
    "segment.ms": str(SEGMENT_SECONDS * 1000),
}
# Otherwise Kafka waits until half of the topic is new, and an erased data key stays until then.
_DATA_KEYS = {"max.compaction.lag.ms": str(ERASED_KEY_DAYS * 86400 * 1000)}


def new_settings(spec: TopicSpec, replicas: int, min_replicas: int | None) -> dict[str, str]:
    return {
        **(_COMPACTED if spec.compacted else {"cleanup.policy": "delete"}),
        **(_DATA_KEYS if spec.name.endswith(DATA_KEYS_TOPIC) else {}),  # Its name may have a prefix.
        **retention_settings(spec.compacted, spec.retention),
        "retention.bytes": "-1",
        "min.insync.replicas": str(min_replicas or _usual_min_replicas(replicas)),
        "message.timestamp.type": "LogAppendTime",  # No publisher's clock decides retention or a replay.
    }


def retention_settings(compacted: bool, retention: float | None) -> dict[str, str]:
    """Without compaction `delete.retention.ms` does nothing, so there it marks a retention as set through Tidings."""
    milliseconds = _FOR_EVER_MS if retention is None else math.ceil(retention * 1000)
    if milliseconds >= _FOR_EVER_MS:
        return {"delete.retention.ms": str(_LONGEST_TOMBSTONES_MS)} if compacted else {"retention.ms": "-1"}
    if compacted:
        return {"delete.retention.ms": str(milliseconds)}
    return {"retention.ms": str(milliseconds), "delete.retention.ms": str(_mark(milliseconds))}


def _mark(retention_ms: int) -> int:
    return retention_ms % (_LONGEST_TOMBSTONES_MS - 1) + 1  # One more, so that a day is not Kafka's default.


def _usual_min_replicas(replicas: int) -> int:
    """Fewer than all, so that one broker can restart."""
    return 2 if replicas > 2 else 1


@dataclass(frozen=True)
class TopicSettings:
    """A topic as Kafka describes it. A hosted service may leave settings out."""

    name: str
    partitions: int
    replicas: int
    values: Mapping[str, str]

    @property
    def spec(self) -> TopicSpec:
        compacted = "compact" in self._policy
        milliseconds = self._number("delete.retention.ms" if compacted else "retention.ms")
        unlimited = not 0 <= milliseconds < _FOR_EVER_MS or (compacted and milliseconds == _LONGEST_TOMBSTONES_MS)
        return TopicSpec(self.name, self.partitions, None if unlimited else milliseconds / 1000, compacted)

    def expectation(self, declared: TopicSpec) -> TopicSpec:
        """What to hold the topic to. The connection itself reports a declared retention that differs at the start."""
        ours = self.spec.compacted and self.values.get("min.compaction.lag.ms") == _COMPACTED["min.compaction.lag.ms"]
        retention = self.spec.retention if declared.retention is not None or ours else None
        return TopicSpec(self.name, self.partitions, retention, declared.compacted)

    def hazards(self, expected: TopicSpec, address: KafkaAddress, brokers: int) -> list[Hazard]:
        return [*self._cleanup_hazards(expected), *self._replica_hazards(address, brokers)]

    def _cleanup_hazards(self, expected: TopicSpec) -> Iterator[Hazard]:
        spec, deletes = self.spec, "delete" in self._policy
        age, size = self._number("retention.ms"), self._number("retention.bytes")
        if spec.compacted and not expected.compacted:
            harm = "only the latest event of each key is kept"
            yield self._hazard("cleanup.policy", harm, "delete", otherwise="declare it as an EntityTopic")
        if spec.compacted and deletes and (0 <= age < _FOR_EVER_MS or size >= 0):
            harm = "retention.ms or retention.bytes removes even the latest state of a key"
            yield self._hazard("cleanup.policy", harm, "compact")._replace(refused=expected.compacted)
        if deletes and not spec.compacted and size >= 0:
            yield self._hazard("retention.bytes", "a full partition drops its oldest events, read or not", "-1")
        if spec.retention is None or spec.retention >= (math.inf if expected.retention is None else expected.retention):
            return
        accept = "declare that retention"
        if spec.compacted and expected.compacted:
            [wanted] = retention_settings(True, expected.retention).values()
            yield self._hazard("delete.retention.ms", "a reader that is so far behind misses deletions", wanted, accept)
        elif not spec.compacted and self._number("delete.retention.ms") != _mark(age):
            wanted = retention_settings(False, expected.retention)["retention.ms"]
            yield self._hazard("retention.ms", "events are dropped at that age, read or not", wanted, accept)

    def _replica_hazards(self, address: KafkaAddress, brokers: int) -> Iterator[Hazard]:
        if self.replicas <= 1:
            if (address.replicas or brokers) > 1 and not address.event_hubs:  # That keeps copies out of sight.
                remedy = "Add replicas with kafka-reassign-partitions.sh, or accept that with replicas=1 in the URL"
                yield Hazard("a replication factor of 1", "its events are lost with one broker's disk", remedy)
            return
        if self.values.get("unclean.leader.election.enable") == "true":
            harm = "a replica that lacks confirmed events may become the leader"
            yield self._hazard("unclean.leader.election.enable", harm, "false")
        least, wanted = self._number("min.insync.replicas"), address.min_replicas or _usual_min_replicas(self.replicas)
        accept = f"accept that with min_replicas={least} in the URL"
        if 0 < least < wanted:
            yield self._hazard("min.insync.replicas", "too few brokers may confirm an event", str(wanted), accept)
        elif least >= self.replicas and least != wanted:
            yield self._hazard(
                "min.insync.replicas", "nothing is stored while one broker restarts", str(wanted), accept
            )

    def _hazard(self, setting: str, harm: str, wanted: str, otherwise: str = "") -> Hazard:
        command = f"kafka-configs.sh --alter --topic {self.name} --add-config {setting}={wanted}"
        remedy = f"Run `{command}`" + (f", or {otherwise}" if otherwise else "")
        return Hazard(f"{setting}={self.values[setting]}", harm, remedy)

    @property
    def _policy(self) -> str:
        return self.values.get("cleanup.policy", "delete").lower()

    def _number(self, setting: str) -> int:
        return int(self.values.get(setting) or -1)
