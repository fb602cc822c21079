"""Topics: a name, a type, and how each event gets its key and subject."""

import builtins
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, ClassVar, Generic, TypedDict, TypeVar, Unpack, overload

from msgspec.structs import replace

from tidings._base import limits
from tidings._base.annotations import unaliased, union_members
from tidings._base.codecs import Codec, ManagedCodec, codec_for
from tidings._base.codecs.records import json_names
from tidings._base.codecs.set_order import set_sorter
from tidings._base.errors import ConfigurationError, InvalidEvent
from tidings._base.model.cloudevents import attribute_text
from tidings._base.model.durations import Duration, seconds
from tidings._base.model.foreign import ForeignRecords
from tidings._base.model.keys import Key, Keys, field_of, field_text
from tidings._base.model.log import Batch, Record, TopicSpec
from tidings._base.model.subjects import SubjectTemplate

T = TypeVar("T")

DEFAULT_PARTITIONS = 12


class TopicOptions(TypedDict, Generic[T], total=False):
    """The options of a `Topic`."""

    key: str | Callable[[T], Key | None] | None
    subject: str | Callable[[T], str | None] | None
    partitions: int
    retention: Duration | None
    codec: Codec[T] | None
    event_type: str | None
    may_break: Sequence[str]
    id_header: str | None
    erasable: bool


class Topic(Generic[T]):
    """A named stream of events of one type.

    key: the field, or a function, that gives an event's key. Events of one key are handled in order.
    subject: a template such as "{region}/{partner}", or a function, for subscriptions to filter on.
    partitions: the most workers that can share a subscription; 12 by default.
    retention: how long events are kept; for good by default.
    codec: JSON by default, and the bytes themselves for the type `bytes`.
    event_type: the CloudEvents `type`; the topic's name by default.
    may_break: subscriptions that need not be able to read this type. For any other, publishing it is refused.
    id_header: the plain header in which another program puts each event's id, such as "id" for Debezium's outbox.
    erasable: encrypts each key's events with a data key of its own, so that `tidings erase` can erase them.

    `partitions` and `retention` apply when the topic is created. One that exists is used as it is, with a warning,
    but a consumer that states no `partitions` leaves them to the first publisher.
    """

    compacted: ClassVar[bool] = False
    internal: ClassVar[bool] = False

    @overload
    def __init__(self, name: str, type: type[T], **options: Unpack[TopicOptions[T]]) -> None: ...
    @overload
    def __init__(self, name: str, type: object, **options: Unpack[TopicOptions[T]]) -> None: ...
    def __init__(self, name: str, type: Any, **options: Unpack[TopicOptions[T]]) -> None:
        self.name = check_topic_name(name, internal=self.internal)
        if unknown := options.keys() - TopicOptions.__optional_keys__:
            raise ConfigurationError(f"topic {name!r} has no option {', '.join(sorted(unknown))}")
        self.type = type = unaliased(type)
        self.key = options.get("key")
        self.keys = Keys(type, self.key)
        self.subject = options.get("subject")
        self.codec: Codec[T] = codec_for(type, options.get("codec"), name)
        self.has_registry = getattr(self.codec, "registry", None) is not None
        self.may_break = options.get("may_break", ())
        self.id_header = options.get("id_header")
        self.erasable = options.get("erasable", False)
        self.event_type = attribute_text("type", options.get("event_type") or name)
        partitions, retention = options.get("partitions", DEFAULT_PARTITIONS), options.get("retention")
        if builtins.type(partitions) is not int or not 1 <= partitions <= limits.PARTITIONS:
            raise ConfigurationError(f"topic {name!r} needs 1 to {limits.PARTITIONS} partitions, not {partitions!r}")
        kept = None if retention is None else seconds(retention, f"the retention of topic {name!r}")
        self.spec = TopicSpec(name, partitions, kept, self.compacted)
        self.states_partitions = "partitions" in options
        self._template = SubjectTemplate(self.subject) if isinstance(self.subject, str) else None
        self._check_fields()
        self._foreign = ForeignRecords(self) if self.compacted or self.id_header else None

    def __repr__(self) -> str:
        return f"{builtins.type(self).__name__}({self.name!r})"

    def prepare(self) -> None:
        """Raise ConfigurationError if events of this type cannot be read."""
        if isinstance(self.codec, ManagedCodec):
            self.codec.prepare()

    def key_of(self, event: T) -> bytes | None:
        """The event's key as it is stored, or None if it has none."""
        if self.key is None:
            return None
        key = self.keys.encode(field_of(event, self.key) if isinstance(self.key, str) else self.key(event))
        if self.erasable and not key:
            raise InvalidEvent("it has no key, by which it could be erased")
        return key

    def subject_of(self, event: T) -> str | None:
        """The event's subject, or None if the topic has none."""
        if self._template:
            return self._template.fill(lambda path: field_text(event, path))
        return self.subject(event) if callable(self.subject) else None

    @cached_property
    def sort_sets(self) -> Callable[[T, bytes], bytes] | None:
        """Gives an event's data in the form from which its id is derived. None if the type has no set."""
        return set_sorter(self.type, self.codec)

    def interpret(self, record: Record, id: str | None = None) -> Record:
        """A record as handlers see it. Only another program's changes, and a redriven one keeps its `id`."""
        return self._foreign.interpret(record, id) if self._foreign else record

    def interpret_batch(self, batch: Batch) -> Batch:
        """The batch, with the records of other programs read as this topic declares."""
        if self._foreign is None:
            return batch
        return replace(batch, records=list(map(self._foreign.interpret, batch.records)))

    def _check_fields(self) -> None:
        decoded = getattr(self.codec, "event_type", self.type) if isinstance(self.codec, ManagedCodec) else self.type
        if _is_other_class(decoded, self.type):
            raise ConfigurationError(
                f"topic {self.name!r} is of {self.type.__name__}, and its codec would give handlers "
                f"{decoded.__name__}. Give both the same type"
            )
        if self.id_header is not None and not (isinstance(self.id_header, str) and self.id_header.strip()):
            raise ConfigurationError(f'topic {self.name!r}: id_header takes the name of a header, such as "id"')
        if not isinstance(self.may_break, list | tuple) or not all(isinstance(each, str) for each in self.may_break):
            raise ConfigurationError(f'topic {self.name!r}: may_break takes a list such as ["rewards.points"]')
        if self.compacted and self.key is None:
            raise ConfigurationError(f"entity topic {self.name!r} needs a key")
        if not isinstance(self.erasable, bool):
            raise ConfigurationError(f"topic {self.name!r}: erasable takes True or False")
        if self.erasable and self.key is None:
            raise ConfigurationError(f"erasable topic {self.name!r} needs a key, by which to erase its events")
        for option in (self.key, self.subject):
            if not (option is None or isinstance(option, str) or callable(option)):
                raise ConfigurationError(f"topic {self.name!r}: key and subject are text or functions, not {option!r}")
        paths = ([self.key] if isinstance(self.key, str) else []) + (self._template.fields if self._template else [])
        for path in paths:
            self.check_field(path)

    def check_field(self, path: str) -> None:
        """Raise ConfigurationError if some of its events cannot have the field at which this path starts."""
        name = path.partition(".")[0]
        for member in union_members(self.type) or [self.type]:
            known = json_names(member)
            if known is not None and name not in known and not hasattr(member, name):
                raise ConfigurationError(
                    f"topic {self.name!r}: {member.__name__} has no field {name!r}, only {', '.join(known)}"
                )


class EntityTopic(Topic[T]):
    """A topic that keeps the latest state of each key. Handlers get None for a key that was deleted.

    Its `retention` is how long such tombstones stay. The latest state of a key never expires.
    """

    compacted = True

    def key_of(self, event: T) -> bytes:
        key = super().key_of(event)
        if key is None:
            raise InvalidEvent("its key is None, and every event of an entity topic needs one")
        return key


class InternalTopic(Topic[T]):
    """One of Tidings' own topics."""

    internal = True

    @staticmethod
    def of(spec: TopicSpec) -> "InternalTopic[bytes]":
        """A topic of raw bytes with these settings."""
        topic = InternalTopic(spec.name, bytes)
        topic.spec = spec
        return topic


def _is_other_class(decoded: Any, declared: Any) -> bool:
    """A topic of `dict`, a TypedDict or `Any` promises handlers no class."""
    if not (isinstance(decoded, type) and isinstance(declared, type)) or declared is Any or issubclass(declared, dict):
        return False
    return declared not in decoded.__mro__


def check_topic_name(name: str, *, internal: bool = False) -> str:
    """The name, if a topic may have it. Raises ConfigurationError otherwise."""
    limits.check_name(name, "a topic", limits.TOPIC_NAME_LENGTH)
    if name.startswith(limits.INTERNAL_PREFIX) and not internal:
        raise ConfigurationError(f"{name!r}: names that start with {limits.INTERNAL_PREFIX!r} are Tidings' own")
    return name
