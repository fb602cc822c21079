"""Data keys: the secrets that encrypt an erasable topic's events, one for each of its keys, in a compacted topic.

A data key is stored before any event that uses it. Publishers who race may each make one, and an erasure names all.
A process trusts its copy for `TRUSTED_FOR` seconds, and an erasure waits that long. So once an erasure has returned,
no process encrypts or decrypts with its data keys.
"""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator
from contextlib import suppress
from itertools import groupby
from operator import itemgetter
from typing import TYPE_CHECKING, NamedTuple

from msgspec import Struct

from tidings._base.errors import ConfigurationError, EngineError, FormatError, NotFound
from tidings._base.limits import DATA_KEYS_TOPIC, UNREAD_PREFIX
from tidings._base.model.formats import Format
from tidings._base.model.log import Batch, OutgoingRecord, Record, TopicSpec
from tidings._base.model.outgoing_records import random_id
from tidings._base.runtime.single_flight import SingleFlight
from tidings._core.log.replica import Replica
from tidings._core.log.temp_index import TempIndex
from tidings.engines.interface import Engine

if TYPE_CHECKING:
    from nacl.secret import Aead

DATA_KEYS = TopicSpec(DATA_KEYS_TOPIC, 1, retention=7 * 86_400, compacted=True)
TRUSTED_FOR = 0.5
_SECRET_BYTES = 32

# Stores keys and values in one of Tidings' own topics, which it creates if need be.
WriteMany = Callable[[TopicSpec, Iterable[tuple[bytes, bytes | None]]], Awaitable[None]]
# Deletes what an app keeps outside the engine of the events of a topic and a key, up to a Unix time.
Eraser = Callable[[str, bytes, float], Awaitable[None]]


class StoredKey(Struct, array_like=True):
    """A data key, under the name "key/TOPIC/ID"."""

    key: bytes  # Of the events that it encrypts.
    secret: bytes


class StoredErasure(Struct, array_like=True):
    """The lasting note of an erasure, named "erasure/TOPIC/ID". It tells an erased event from a damaged one."""

    key: bytes
    time: float
    key_ids: list[str]


DATA_KEY = Format("data key", 1, StoredKey)
ERASURE = Format("erasure", 1, StoredErasure)


class DataKey(NamedTuple):
    """A data key as a process's copy has it."""

    id: str
    secret: bytes
    offset: int

    @property
    def is_overwritten(self) -> bool:
        return not any(self.secret)


_SCHEMA = """
PRAGMA secure_delete = ON;
CREATE TABLE keys (topic TEXT, id TEXT, key BLOB, secret BLOB, offset INTEGER, PRIMARY KEY (id, topic));
CREATE INDEX keys_by_key ON keys (topic, key);
CREATE TABLE erasures (topic TEXT, id TEXT, key BLOB, time REAL, PRIMARY KEY (topic, id));
CREATE INDEX erasures_by_key ON erasures (topic, key);
CREATE TABLE erased (id TEXT PRIMARY KEY, topic TEXT, key BLOB);
CREATE INDEX erased_by_key ON erased (topic, key);
"""
_NOTE_ERASED = "REPLACE INTO erased VALUES (?, ?, ?)"


class KeyIndex:
    """A copy of the data keys and erasures, which may outgrow memory."""

    def __init__(self) -> None:
        self.version = object()  # Another after each erasure.
        self._db = TempIndex(_SCHEMA)

    def apply(self, batch: Batch) -> None:
        changes = (change for record in batch.records for change in _changes(record))
        for statement, alike in groupby(changes, itemgetter(0)):
            self._db.change(statement, [row for _, row in alike])
            if statement == _NOTE_ERASED:
                self.version = object()

    def by_id(self, topic: str, id: str) -> DataKey | None:
        """What a source sets aside is encrypted with a data key of the topic that it was meant for."""
        if topic.startswith(UNREAD_PREFIX):
            return next(iter(self._keys("id = ?", id)), None)
        return next(iter(self._keys("topic = ? AND id = ?", topic, id)), None)

    def of_key(self, topic: str, key: bytes) -> list[DataKey]:
        """Those too whose erasure was cut short."""
        return self._keys("topic = ? AND key = ?", topic, key)

    def usable(self, topic: str, key: bytes) -> DataKey | None:
        found = self._keys("topic = ? AND key = ? AND NOT EXISTS (SELECT 1 FROM erased WHERE id = keys.id)", topic, key)
        return next((it for it in found if not it.is_overwritten), None)

    def is_erased(self, id: str) -> bool:
        return bool(self._db.value("SELECT EXISTS (SELECT 1 FROM erased WHERE id = ?)", id))

    def erased_ids(self, topic: str, key: bytes) -> list[str]:
        return [id for (id,) in self._db.rows("SELECT id FROM erased WHERE topic = ? AND key = ?", topic, key)]

    def erased_at(self, topic: str, key: bytes) -> float:
        """The Unix time of the key's last erasure, or 0."""
        return float(self._db.value("SELECT max(time) FROM erasures WHERE topic = ? AND key = ?", topic, key) or 0)

    def erasures(self) -> list[tuple[str, bytes, float]]:
        """The topic, key and time of each key's last erasure, oldest first."""
        query = "SELECT topic, key, max(time) FROM erasures GROUP BY topic, key ORDER BY 3"
        return [(topic, key, moment) for topic, key, moment in self._db.rows(query)]

    def names_in(self, topic: str) -> list[bytes]:
        """Those of all the records about a topic."""
        query = (
            "SELECT 'key', id FROM keys WHERE topic = ?1 UNION ALL SELECT 'erasure', id FROM erasures WHERE topic = ?1"
        )
        return [_name(kind, topic, id) for kind, id in self._db.rows(query, topic)]

    def close(self) -> None:
        self._db.close()

    def _keys(self, condition: str, *parameters: object) -> list[DataKey]:
        rows = self._db.rows(f"SELECT id, secret, offset FROM keys WHERE {condition}", *parameters)
        return [DataKey(*row) for row in rows]


class DataKeys:
    """A connection's access to the data keys. It follows them from its first `refresh` on."""

    def __init__(self, engine: Engine, write: WriteMany) -> None:
        self._engine = engine
        self._write = write
        # A record is replaced only by its tombstone, so one look at the topic's end is enough.
        self._replica = Replica(engine, DATA_KEYS.name, KeyIndex, compacted=False)
        self._refreshing = SingleFlight()
        self._trusted_until = 0.0
        self._making: dict[tuple[str, bytes], asyncio.Event] = {}  # So that concurrent publishes share a new one.

    @property
    def index(self) -> KeyIndex:
        return self._replica.state

    @property
    def is_current(self) -> bool:
        return time.monotonic() < self._trusted_until

    async def refresh(self) -> None:
        """Wait until the copy has all that was stored before this call."""
        await self._refreshing.join_next(None, self._catch_up)

    async def keep_current(self) -> None:
        """Wait until the copy has every erasure that returned before this call."""
        if not self.is_current:
            await self.refresh()

    async def provide(self, topic: str, keys: Collection[bytes]) -> dict[bytes, tuple[str, bytes]]:
        """The id and secret of a data key for each of these keys. Those that are missing are made and stored."""
        await self.keep_current()
        while made := next((self._making[topic, key] for key in keys if (topic, key) in self._making), None):
            await made.wait()
        found = {key: (it.id, it.secret) for key in keys if (it := self.index.usable(topic, key))}
        if new := {key: (random_id(), os.urandom(_SECRET_BYTES)) for key in keys if key not in found}:
            entries = [(_name("key", topic, id), DATA_KEY.encode(StoredKey(key, it))) for key, (id, it) in new.items()]
            self._making |= dict.fromkeys([(topic, key) for key in new], done := asyncio.Event())
            try:
                await self._write(DATA_KEYS, entries)
                await self.refresh()
            finally:
                for key in new:
                    del self._making[topic, key]
                done.set()
        return found | new

    async def note_erasure(self, topic: str, key: bytes, now: float) -> list[DataKey]:
        """Store that the key's data keys are not to be used again, and return them."""
        await self.refresh()
        doomed = self.index.of_key(topic, key)
        erasure = StoredErasure(key, now, [it.id for it in doomed])
        await self._write(DATA_KEYS, [(_name("erasure", topic, random_id()), ERASURE.encode(erasure))])
        await self.refresh()
        return doomed

    async def shred(self, doomed: Iterable[DataKey]) -> str | None:
        """Overwrite them, before they are removed. Returns what the engine's server has yet to do."""
        secrets = {it.offset: it.secret for it in doomed if not it.is_overwritten}
        return await self._engine.shred(DATA_KEYS.name, 0, secrets)

    async def shred_replaced(self, records: Iterable[OutgoingRecord]) -> None:
        """Overwrite the data keys that these records of another engine's are about to remove."""
        if names := [_parts(it.key) for it in records if it.value is None]:
            await self.refresh()
            if doomed := [it for kind, *name in names if kind == "key" and (it := self.index.by_id(*name))]:
                await self.shred(doomed)

    async def remove(self, topic: str, doomed: Iterable[DataKey]) -> None:
        await self._write(DATA_KEYS, [(_name("key", topic, it.id), None) for it in doomed])

    async def remove_topic(self, topic: str) -> None:
        await self.refresh()
        if names := self.index.names_in(topic):
            await self._write(DATA_KEYS, [(name, None) for name in names])

    async def close(self) -> None:
        await self._replica.close()
        await self._refreshing.cancel()

    async def _catch_up(self) -> None:
        began = time.monotonic()
        try:
            with suppress(NotFound):  # No data key has been made yet.
                await self._replica.catch_up()
        except FormatError as error:  # No fault of the event that is being read.
            raise EngineError(f"cannot read the data keys: {error}") from None
        self._trusted_until = began + TRUSTED_FOR


def cipher_type() -> "type[Aead]":
    """XChaCha20-Poly1305. Raises ConfigurationError if the extra is missing."""
    try:
        from nacl.secret import Aead
    except ImportError as error:
        raise ConfigurationError('an erasable topic needs PyNaCl: pip install "tidings[erase]"') from error
    return Aead


def encrypt(secret: bytes, data: bytes) -> bytes:
    return bytes(cipher_type()(secret).encrypt(data))


def decrypt(secret: bytes, data: bytes) -> bytes | None:
    """None if that secret did not encrypt it, or it has been changed since."""
    cipher = cipher_type()
    from nacl.exceptions import CryptoError

    try:
        return cipher(secret).decrypt(data)
    except CryptoError:
        return None


def _changes(record: Record) -> Iterator[tuple[str, tuple[object, ...]]]:
    """The statements that bring a copy up to this record, each with its parameters."""
    kind, topic, id = _parts(record.key)
    if record.value is None:
        yield f"DELETE FROM {'keys' if kind == 'key' else 'erasures'} WHERE topic = ? AND id = ?", (topic, id)
    elif kind == "key":
        it = DATA_KEY.decode(record.value)
        yield "REPLACE INTO keys VALUES (?, ?, ?, ?, ?)", (topic, id, it.key, it.secret, record.offset)
    else:
        erasure = ERASURE.decode(record.value)
        yield "REPLACE INTO erasures VALUES (?, ?, ?, ?)", (topic, id, erasure.key, erasure.time)
        yield from ((_NOTE_ERASED, (each, topic, erasure.key)) for each in erasure.key_ids)


def _parts(name: bytes | None) -> tuple[str, str, str]:
    kind, _, rest = (name or b"").decode(errors="replace").partition("/")
    topic, _, id = rest.partition("/")
    return kind, topic, id


def _name(kind: str, topic: str, id: str) -> bytes:
    return f"{kind}/{topic}/{id}".encode()
