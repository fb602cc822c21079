"""Packed data: what is stored in place of an event's encoded bytes when they are encrypted or lie in a blob.

It describes itself, so dead letters, delays and copies of an engine carry it unchanged. See `_core/packing`.
"""

from abc import ABCMeta, abstractmethod
from typing import Annotated, Self

from msgspec import Meta, Struct, StructMeta

from tidings._base import limits
from tidings._base.model.cloudevents import ERASED
from tidings._base.model.formats import Format
from tidings._base.model.log import Record

# Neither UTF-8 nor MessagePack can start so. An event's own bytes that do are packed too, so none can pose as packed.
MAGIC = b"\xc1tidings"
_STAND_IN = "_tidings_stand_in"
_LARGEST_BLOB = limits.LARGE_EVENT_BYTES + 1024


class Blob(Struct, array_like=True, frozen=True):
    """A reference to an object in its topic's folder of the blob store. Its name can spell no other path."""

    name: Annotated[str, Meta(pattern=r"\A[0-9a-f]{32}\Z")]
    size: Annotated[int, Meta(ge=0, le=_LARGEST_BLOB)]
    sha256: bytes


class Packed(Struct, array_like=True, frozen=True):
    """An event's data, or where it lies."""

    key_id: str  # Of the data key that encrypted it. Empty if it is not encrypted.
    body: bytes = b""
    blob: Blob | None = None

    def encode(self) -> bytes:
        """The bytes that are stored in place of the event's own."""
        return MAGIC + PACKED.encode(self)

    @staticmethod
    def decode(value: bytes | None) -> "Packed":
        """Raises FormatError."""
        return PACKED.decode((value or b"")[len(MAGIC) :])


PACKED = Format("packed data", 1, Packed)

# A topic, and the id of one of its data keys.
DataKeyName = tuple[str, str]


class _AbstractStructMeta(StructMeta, ABCMeta):
    """The metaclass of a Struct with abstract methods."""


class Derived(Struct, metaclass=_AbstractStructMeta, kw_only=True, omit_defaults=True):
    """The base of a stored value that may be made of erasable events. `Packer.derived` encrypts and decrypts it."""

    data_keys: tuple[DataKeyName, ...] = ()  # Those of the events.
    encrypted: bytes = b""  # In its stored form, which lacks the data: the whole value.

    @abstractmethod
    def without_data(self) -> Self:
        """A copy with only what may outlast an erasure."""


def withhold_text(error: BaseException, stand_in: str) -> None:
    """Have dead letters and checkpoints keep `stand_in`, for an error whose text may quote an erasable event."""
    vars(error)[_STAND_IN] = stand_in


def stand_in_for(error: BaseException) -> str | None:
    """The text that `withhold_text` gave the error, if any."""
    return vars(error).get(_STAND_IN)


class UnpackedRecord(Record, gc=False):
    """A record with the event's own bytes as its value, made from a `stored` one with packed data."""

    stored: Record | None = None
    was_encrypted: bool = False

    @classmethod
    def made_from(cls, stored: Record, value: bytes, was_encrypted: bool) -> Self:
        """The stored record, with its unpacked value."""
        record = cls.of(stored.offset, stored.key, value, stored.attributes())
        record.stored, record.was_encrypted = stored, was_encrypted
        return record

    def fingerprint(self) -> int:
        return stored_form(self).fingerprint()


def is_packed(value: bytes | None) -> bool:
    """Whether the stored bytes are a `Packed`, which stands for an encrypted event or one in a blob."""
    return value is not None and value.startswith(MAGIC)


def needs_unpacking(record: Record) -> bool:
    """Whether the record's value is packed, and has not been unpacked yet."""
    return record.value is not None and record.value.startswith(MAGIC) and type(record) is not UnpackedRecord


def stored_form(record: Record) -> Record:
    """The record as the engine has it, whether or not it has been unpacked since."""
    return (record.stored or record) if isinstance(record, UnpackedRecord) else record


def was_encrypted(record: Record) -> bool:
    """Whether the record was decrypted as it was unpacked."""
    return isinstance(record, UnpackedRecord) and record.was_encrypted


def is_erasure(record: Record) -> bool:
    """Whether it is the notice that its key's earlier events were erased. In an entity topic that is a tombstone."""
    return record.value is None and ERASED in record.attributes()
