"""Decisions: lasting notes of which dead letters an operator has redriven or discarded.

A letter goes when its request has been carried out. A database that is restored from an older backup must still learn
what became of it, so subscriptions that write to a database keep a small note beside their letters.
"""

from contextlib import aclosing
from typing import Literal, NamedTuple, Protocol

from msgspec import Struct
from msgspec.structs import replace

from tidings._base.model.formats import Format
from tidings._base.model.log import OutgoingRecord
from tidings._core.client.connection import Connection
from tidings._core.dead_letters.store import LETTER, DeadLetterStore, StoredLetter
from tidings._core.log.readers import scan


class LetterDecision(Struct):
    """A note that one dead letter was redriven or discarded."""

    status: Literal["redrive", "discard"]
    partition: int
    offset: int
    id: str
    copied_from: dict[str, int] = {}  # By the subscription's earlier names: its offset among their dead letters.


DECISION = Format("decision", 1, LetterDecision)
_PREFIX = b"decided:"  # No subscription's name has a colon, so these are taken for nobody's letters.


class LetterHistory(NamedTuple):
    """A subscription's dead letters, and the decisions about those that are gone."""

    current: list[StoredLetter]  # Letters and requests, without their events.
    decided: list[tuple[int, LetterDecision]]  # About those that are gone, each with its offset among the dead letters.


class LetterOwner(Protocol):
    """A subscription, as far as its dead letters go. A `RegisteredSubscription` is one."""

    @property
    def name(self) -> str: ...
    @property
    def letter_store(self) -> DeadLetterStore: ...
    @property
    def letters_from(self) -> int: ...


def decision_record(
    connection: Connection,
    registered: LetterOwner,
    letter: StoredLetter,
    status: Literal["redrive", "discard"],
) -> OutgoingRecord:
    """Append it after the request, so that it never lies before a request that is yet to be carried out."""
    return note_record(
        connection, registered, LetterDecision(status, letter.partition, letter.offset, letter.attributes["id"])
    )


def decision_owner(key: bytes) -> tuple[str, bool]:
    """The subscription that a record among the dead letters belongs to, and whether the record is a note."""
    return key.removeprefix(_PREFIX).partition(b"/")[0].decode(errors="replace"), key.startswith(_PREFIX)


async def copy_letters(connection: Connection, old: LetterOwner, new: LetterOwner) -> bool:
    """Give a subscription the letters, requests and notes of its old name. Returns whether there were any."""
    store, (current, decided) = old.letter_store, await _read(connection, old)
    offsets = {at for at, _ in current.values()}
    start = {store.partition: min(offsets)} if offsets else {}
    async with aclosing(scan(connection.engine, store.spec.name, start)) as batches:
        async for batch in batches:
            letters = [LETTER.decode(record.value or b"") for record in batch.records if record.offset in offsets]
            await connection.append_many(store.spec, map(new.letter_store.record, letters))
    notes = [replace(it, copied_from={**it.copied_from, old.name: at}) for at, it in decided.values()]
    await connection.append_many(store.spec, [note_record(connection, new, note) for note in notes])
    return bool(current or decided)


async def remove_decisions(connection: Connection, registered: LetterOwner) -> None:
    """Remove the notes of a subscription that is being deleted, those about letters that have died again included."""
    store, keys = registered.letter_store, set[bytes]()
    start, prefix = {store.partition: registered.letters_from}, _PREFIX + store.prefix
    async with aclosing(scan(connection.engine, store.spec.name, start)) as batches:
        async for batch in batches:
            keys.update(it.key for it in batch.records if it.value and it.key and it.key.startswith(prefix))
    tombstones = (connection.internal_record(store.spec, key, None, store.partition) for key in keys)
    await connection.append_many(store.spec, tombstones)


async def letter_history(connection: Connection, registered: LetterOwner) -> LetterHistory:
    current, decided = await _read(connection, registered)
    gone = [note for key, note in decided.items() if key not in current or note[1].status == "discard"]
    return LetterHistory([letter for _, letter in current.values()], gone)


def note_record(connection: Connection, registered: LetterOwner, note: LetterDecision) -> OutgoingRecord:
    store = registered.letter_store
    key = _PREFIX + (store.removal(note.partition, note.offset, note.id).key or b"")
    return connection.internal_record(store.spec, key, DECISION.encode(note), store.partition)


async def _read(
    connection: Connection, registered: LetterOwner
) -> tuple[dict[bytes, tuple[int, StoredLetter]], dict[bytes, tuple[int, LetterDecision]]]:
    """The letters and the notes, each with its offset, by the key of its letter."""
    store = registered.letter_store
    current: dict[bytes, tuple[int, StoredLetter]] = {}
    decided: dict[bytes, tuple[int, LetterDecision]] = {}
    start = {store.partition: registered.letters_from}
    async with aclosing(scan(connection.engine, store.spec.name, start)) as batches:
        async for batch in batches:
            for record in batch.records:
                key = record.key or b""
                if key.startswith(_PREFIX + store.prefix) and record.value is None:
                    decided.pop(key.removeprefix(_PREFIX), None)
                elif key.startswith(_PREFIX + store.prefix) and record.value:
                    decided[key.removeprefix(_PREFIX)] = record.offset, DECISION.decode(record.value)
                elif store.owns(record) and record.value is None:
                    current.pop(key, None)
                elif store.owns(record):
                    letter = LETTER.decode(record.value or b"")
                    current[key] = record.offset, letter
                    letter.value, letter.error = None, ""
                    if letter.status == "dead":  # It has died again, so the last decision is spent.
                        decided.pop(key, None)
    return current, decided
