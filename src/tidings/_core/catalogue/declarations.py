"""The catalogue's entries for a declared topic, and warnings where the real topic differs from its declaration."""

import logging
from collections.abc import Sequence
from typing import Any

from tidings._base.codecs import Codec, JsonCodec
from tidings._base.model.durations import format_duration
from tidings._base.model.keys import json_path
from tidings._base.model.log import TopicSpec
from tidings._base.model.subjects import SubjectTemplate
from tidings._base.model.subscription import Subscription
from tidings._base.model.topic import Topic
from tidings._base.schemas.codec import SchemaCodec
from tidings._base.schemas.codec_schemas import schema_of
from tidings._base.schemas.contract import ConsumerSchema, ProducerSchema
from tidings._core.catalogue.catalogue import TopicDeclaration

log = logging.getLogger("tidings.catalogue")


def declaration_of(topic: Topic[Any]) -> TopicDeclaration:
    """What the catalogue records of how to find the topic's key and subject."""
    key = json_path(topic.type, topic.key) if isinstance(topic.key, str) else None
    subject = None
    if isinstance(topic.subject, str):
        subject = SubjectTemplate(topic.subject).renamed(lambda path: json_path(topic.type, path))
    opaque = not isinstance(topic.codec, JsonCodec)
    key_needs_code = topic.key is not None and (key is None or opaque)
    subject_needs_code = topic.subject is not None and (subject is None or opaque)
    return TopicDeclaration(
        key, subject, key_needs_code, subject_needs_code, topic.event_type, topic.codec.content_type
    )


def offer_of(app: str, codec: Codec[Any], may_break: Sequence[str] = ()) -> ProducerSchema:
    """What the catalogue records of an app that publishes with this codec."""
    mark = codec.mark if isinstance(codec, SchemaCodec) else None
    return ProducerSchema(app, schema_of(codec, writing=True), list(may_break), (mark or b"").hex())


def reader_of(app: str, subscription: Subscription) -> ConsumerSchema:
    return ConsumerSchema(app, schema_of(subscription.topic.codec, writing=False), subscription.filter is not None)


class MismatchWarnings:
    """A log of warnings about differences between declarations and their topics, which gives each only once."""

    def __init__(self) -> None:
        self._reported: set[str] = set()

    def compare_settings(self, declared: TopicSpec, actual: TopicSpec, states_partitions: bool) -> None:
        name = actual.name
        anew = f"use a new topic, or run `tidings delete topic {name}`, which deletes its events"
        if declared.retention is not None and not _same_retention(declared.retention, actual.retention):
            wanted = format_duration(declared.retention)
            kept = "good" if actual.retention is None else format_duration(actual.retention)
            self._warn(
                f"topic {name!r} is declared to keep events for {wanted}, but exists and keeps them for {kept}. "
                f"Correct the retention that is declared, or run `tidings retention {name} {wanted}`"
            )
        if states_partitions and declared.partitions != actual.partitions:
            self._warn(
                f"topic {name!r} is declared with {declared.partitions} partitions, but exists with "
                f"{actual.partitions} and keeps them. Declare partitions={actual.partitions}; or, to have "
                f"{declared.partitions}, run `tidings repartition {name} {declared.partitions}`"
            )
        if declared.compacted and not actual.compacted:
            self._warn(
                f"topic {name!r} is declared as an EntityTopic, which is compacted, but exists and is not compacted: "
                f"every event is kept. Declare it as a Topic; or, to have it compacted, {anew}"
            )
        if actual.compacted and not declared.compacted:
            self._warn(
                f"topic {name!r} is declared as a Topic, which is not compacted, but exists and is compacted: only the "
                f"latest event of each key is kept. Declare it as an EntityTopic; or, to keep every event, {anew}"
            )

    def compare_fields(self, topic: str, ours: TopicDeclaration, known: TopicDeclaration | None) -> None:
        """Only a field or a template can be compared, and not a function."""
        if known is None:
            return
        for what, stated, before, harm in (
            ("key", ours.key, known.key, "Events are in order only where their keys are the same"),
            ("subject", ours.subject, known.subject, "Filters on one form of subject miss the other"),
        ):
            if stated and before and stated != before:
                self._warn(
                    f"topic {topic!r} is declared with the {what} {stated!r}, but exists with the {what} {before!r}. "
                    f"{harm}. Give every declaration of it the same {what}, or use a new topic"
                )

    def _warn(self, message: str) -> None:
        if message not in self._reported:
            self._reported.add(message)
            log.warning("%s", message)


def _same_retention(declared: float, actual: float | None) -> bool:
    """An engine may round it up to a millisecond."""
    return actual is not None and abs(declared - actual) <= 0.001
