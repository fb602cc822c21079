"""TopicCopier: the copy of one topic, which can be killed at any moment and goes on without a repeat.

The source's partitions are copied one after another. So where several go into one, each is a single span of it for
each pass, and a subscription's progress there stays short to describe.
"""

import hashlib
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import aclosing, suppress

from msgspec import msgpack
from msgspec.structs import replace

from tidings._base.errors import ConfigurationError, EngineError, NotFound, PublishError, TidingsError
from tidings._base.limits import INTERNAL_PREFIX
from tidings._base.model.log import Batch, OutgoingRecord, Record, TopicSpec
from tidings._base.model.marks import Mark
from tidings._core.client.connection import Connection
from tidings._core.client.publisher import APPEND_BYTES, APPEND_RECORDS
from tidings._core.log.move_journal import ENTRY, CaughtUp, Copied, JournalEntry, Run, Started, Strays
from tidings._core.log.readers import scan, unless_stalled
from tidings._core.log.temp_index import TempIndex
from tidings._core.moving.offset_map import OffsetMap
from tidings._core.moving.rules import Rewrite
from tidings._core.packing.data_keys import DATA_KEYS
from tidings.engines.interface import Engine, Reader

_REMAKES = 5
# Compaction may take a key's record before it is read, for a newer one beyond the end that was looked up.
_LOOKS_AT_COMPACTED = 3


class VerificationError(TidingsError):
    """What was read back from the target is not what was written to it."""


class _Rewound(Exception):
    """The source no longer has what was copied."""


class _NotYetCopied(Exception):
    """A record points to another of the same chunk, whose new offset is not known until that is stored."""


class TopicCopier:
    """The copier of one topic. Give it the journal's entries with `apply` before anything else."""

    def __init__(
        self, source: Engine, target: Connection, journal: TopicSpec, index: TempIndex, rewrite: Rewrite | None
    ) -> None:
        self.on_copied: Callable[[int], None] = lambda events: None
        self.positions: dict[int, int] = {}  # The source's partitions are copied up to these offsets.
        self.events = 0
        self.is_whole = True
        self._source = source
        self._target = target
        self._journal = journal
        self._index = index
        self._rewrite = rewrite
        self._map: OffsetMap | None = None
        self._marks: dict[int, bytes] = {}
        self._strays: dict[tuple[int, int], bytes] = {}  # The digest of each, by its place.
        self._caught_up = 0.0
        self._knows_tail = False
        self._unsaved: list[JournalEntry] = []

    @property
    def map(self) -> OffsetMap:
        assert self._map is not None
        return self._map

    def apply(self, entry: JournalEntry) -> None:
        match entry:
            case Started():
                self._map = OffsetMap(self._index, entry.topic, entry.source_partitions, entry.partitions)
                self.positions, self._marks, self._strays = {}, {}, {}
                self.events, self.is_whole, self._caught_up = 0, True, entry.time
            case Copied():
                self.map.add(entry.partition, entry.runs)
                self.positions[entry.partition], self._marks[entry.partition] = entry.next, entry.mark
                self.events, self.is_whole = self.events + entry.events, self.is_whole and not entry.overtaken
                for run in entry.runs if self._strays else ():
                    self._strays.pop((run.partition, run.first), None)
            case Strays():
                for digest, partition, offset in entry.records:
                    self._strays[partition, offset] = digest
                    self.map.ends[partition] = max(self.map.ends[partition], offset + 1)
            case CaughtUp():
                self._caught_up = entry.time

    async def catch_up(self, spec: TopicSpec, partitions: int) -> None:
        """Copy all that the source has now, into so many partitions."""
        wanted, began = replace(spec, partitions=partitions), time.time()
        if self._must_start_over(spec, partitions):
            await self._start(spec, wanted)
        elif not self._knows_tail:
            await self._find_strays(spec.name)
            if self._strays and _is_one_sequence(spec):  # There may be holes between them.
                await self._start(spec, wanted)
        try:
            await self._copy(spec)
        except _Rewound:
            await self._start(spec, wanted)
            await self._copy(spec)
        if spec.compacted and began > self._caught_up + (spec.retention or 0) / 10:
            self._note(CaughtUp(spec.name, began))
        await self._store([])

    async def abandon(self, topic: str) -> None:
        """Delete the copy. The journal comes first, so that a kill in between does not leave its entries in force."""
        self._note(Started(topic, 0, 0, 0.0))
        await self._store([])
        with suppress(NotFound):
            await self._target.engine.delete_topic(topic)

    def _must_start_over(self, spec: TopicSpec, partitions: int) -> bool:
        if self._map is None or (self.map.source_partitions, self.map.partitions) != (spec.partitions, partitions):
            return True
        # A tombstone that went unseen would leave its key in the target for good.
        return spec.compacted and spec.retention is not None and time.time() - self._caught_up > spec.retention

    async def _start(self, spec: TopicSpec, wanted: TopicSpec) -> None:
        engine = self._target.engine
        if self._map is not None:
            await self.abandon(spec.name)
        for _ in range(_REMAKES):  # A process that uses the topic may make it again with its own settings.
            [actual] = await engine.ensure([wanted])
            fits = (actual.partitions, actual.compacted) == (wanted.partitions, wanted.compacted)
            starts, ends = await engine.locate(spec.name, "start"), await engine.locate(spec.name, "end")
            if fits and (starts == ends or not (await engine.count(spec.name, dict(enumerate(starts)))).events):
                break
            with suppress(NotFound):
                await engine.delete_topic(spec.name)
        else:
            raise EngineError(f"cannot make topic {spec.name!r} with {wanted.partitions} partitions in the target")
        self._note(Started(spec.name, spec.partitions, wanted.partitions, time.time()))
        self._knows_tail = True
        await self._store([])

    async def _find_strays(self, topic: str) -> None:
        engine, found = self._target.engine, list[tuple[bytes, int, int]]()
        async with aclosing(scan(engine, topic, dict(enumerate(self.map.ends)))) as batches:
            async for batch in batches:
                found += [
                    (_digest(it.key, it.value, it.attributes()), batch.partition, it.offset) for it in batch.records
                ]
        if found:
            self._note(Strays(topic, found))
            await self._store([])
        self._knows_tail = True

    async def _copy(self, spec: TopicSpec) -> None:
        marks = {partition: Mark.decode(mark) for partition, mark in self._marks.items()}
        if marks and await self._source.find_rewinds(spec.name, marks):
            raise _Rewound
        for _ in range(_LOOKS_AT_COMPACTED if spec.compacted else 1):
            ends = await self._source.locate(spec.name, "end")
            if not (behind := [it for it in range(spec.partitions) if self.positions.get(it, 0) < ends[it]]):
                return
            async with (
                aclosing(self._source.reader(spec.name)) as reader,
                aclosing(self._target.engine.reader(spec.name)) as rereader,
            ):
                followed: set[int] = set()
                for partition in behind:
                    mark = self._marks.get(partition)
                    reader.seek(partition, self.positions.get(partition, 0), Mark.decode(mark) if mark else None)
                    while self.positions.get(partition, 0) < ends[partition]:
                        for batch in await unless_stalled(reader.read(), spec.name):
                            await self._copy_batch(spec, batch, rereader, followed)
                    reader.drop(partition)

    async def _copy_batch(self, spec: TopicSpec, batch: Batch, rereader: Reader, followed: set[int]) -> None:
        if batch.rewound:
            raise _Rewound
        if batch.unreadable:
            raise ConfigurationError(f"{batch.unreadable[0].reason}. It cannot be copied, so remove it first")
        records, mark = deque(batch.records), batch.mark.encode()
        if _is_one_sequence(spec):  # Compacted here, since NATS stores a key's second record after other keys' first.
            latest = {it.key: it for it in records}
            records = deque(it for it in records if latest[it.key] is it)
        while True:
            offsets, outgoing = self._next_chunk(batch.partition, records)
            known_ends = list(self.map.ends)
            adopted = self._adopt(outgoing)
            new = [it for index, it in enumerate(outgoing) if index not in adopted] if adopted else outgoing
            if spec.name == DATA_KEYS.name:  # One that was copied may have been erased since.
                await self._target.packer.keys.shred_replaced(new)
            stored = await self._store(new)
            for partition in {it.partition for it in new} - followed:
                rereader.seek(partition, known_ends[partition])
                followed.add(partition)
            await _verify(rereader, spec, new, stored)
            position = records[0].offset if records else batch.next
            runs = _runs(offsets, outgoing, adopted, stored)
            self._note(Copied(spec.name, batch.partition, position, mark, batch.overtaken, len(outgoing), runs))
            self.on_copied(len(outgoing))
            if not records:
                return

    def _next_chunk(self, partition: int, records: deque[Record]) -> tuple[list[int], list[OutgoingRecord]]:
        """As many as one append takes: their offsets in the source, and what is to be stored for them."""
        offsets, outgoing, size = list[int](), list[OutgoingRecord](), 0
        topic, destination, rewrite = self.map.topic, self.map.destination, self._rewrite

        def translate(offset: int) -> int:
            if offsets and offset > offsets[0]:
                raise _NotYetCopied
            return self.map.at_or_after(partition, offset, partition)

        with suppress(_NotYetCopied):
            while records and len(offsets) < APPEND_RECORDS and size < APPEND_BYTES:
                it = records[0]
                value = rewrite(it.key, it.value, translate) if rewrite and it.value is not None else it.value
                target = destination(partition, it.offset, it.key)
                outgoing.append(OutgoingRecord(topic, it.key, value, it.attributes(), target))
                offsets.append(it.offset)
                size += records.popleft().size
        return offsets, outgoing

    def _adopt(self, outgoing: Sequence[OutgoingRecord]) -> dict[int, int]:
        """By index: the offsets of those that a killed move has stored already."""
        if not self._strays:
            return {}
        strays = defaultdict[tuple[int, bytes], deque[int]](deque)
        for (partition, offset), digest in sorted(self._strays.items()):
            strays[partition, digest].append(offset)
        found = (strays.get((it.partition, _digest(it.key, it.value, it.attributes))) for it in outgoing)
        return {index: offsets.popleft() for index, offsets in enumerate(found) if offsets}

    def _note(self, entry: JournalEntry) -> None:
        """It is stored with the next chunk, which saves a round trip."""
        self.apply(entry)
        self._unsaved.append(entry)

    async def _store(self, records: Sequence[OutgoingRecord]) -> list[int]:
        """The records' offsets. Entries share a key, so that the journal can have no hole."""
        notes = [self._target.internal_record(self._journal, b"", ENTRY.encode(it), 0) for it in self._unsaved]
        results = await self._target.engine.append([*records, *notes]) if records or notes else []
        offsets = [it for it in results if isinstance(it, int)]
        if len(offsets) < len(results):
            reason = next(it.reason for it in results if isinstance(it, PublishError))
            raise EngineError(f"cannot store a copy in {self._target.engine.description}: {reason}")
        self._unsaved = []
        return offsets[: len(records)]


def _is_one_sequence(spec: TopicSpec) -> bool:
    """Whether the order of different keys' records matters, as among delays or in a ledger."""
    return spec.compacted and spec.partitions == 1 and spec.name.startswith(INTERNAL_PREFIX)


def _digest(key: bytes | None, value: bytes | None, attributes: Mapping[str, str]) -> bytes:
    return hashlib.blake2b(msgpack.encode((key, value, attributes), order="sorted"), digest_size=16).digest()


def _runs(
    sources: Sequence[int], outgoing: Sequence[OutgoingRecord], adopted: Mapping[int, int], stored: Sequence[int]
) -> list[Run]:
    """One for each partition of the target. No two runs may overlap, in the source or in the target.

    So if some records were adopted, each is a run by itself: a kill may have left holes between the adopted ones, and
    the engine may have stored the others in another order.
    """
    if adopted:
        offsets = iter(stored)
        return [
            Run.of(record.partition, [sources[index]], [adopted[index] if index in adopted else next(offsets)])
            for index, record in enumerate(outgoing)
        ]
    pieces = defaultdict[int, tuple[list[int], list[int]]](lambda: ([], []))
    for record, source, offset in zip(outgoing, sources, stored, strict=True):
        pieces[record.partition][0].append(source)
        pieces[record.partition][1].append(offset)
    return [Run.of(partition, *piece) for partition, piece in pieces.items()]


async def _verify(reader: Reader, spec: TopicSpec, records: Sequence[OutgoingRecord], offsets: Sequence[int]) -> None:
    """Read the records back. The target must have each of them whole, and no other."""
    expected = defaultdict[int, dict[int, OutgoingRecord]](dict)
    for record, offset in zip(records, offsets, strict=True):
        expected[record.partition][offset] = record
    unread = {partition: max(it) for partition, it in expected.items()}
    while unread:
        for batch in await unless_stalled(reader.read(), spec.name):
            sent = expected[batch.partition]
            for it in batch.whole().records:
                if it.offset not in sent:
                    raise _mismatch(spec, batch.partition, it.offset, "was not written by this copy")
                record = sent.pop(it.offset)
                if it.value != record.value or it.key != record.key or it.attributes() != record.attributes:
                    raise _mismatch(spec, batch.partition, it.offset, "differs from the source's")
            if batch.next > unread.get(batch.partition, batch.next):
                del unread[batch.partition]
    latest = {(it.partition, it.key): it for it in records} if spec.compacted else {}
    for partition, missing in expected.items():
        for offset, record in missing.items():
            if latest.get((partition, record.key), record) is record:
                raise _mismatch(spec, partition, offset, "is missing")


def _mismatch(spec: TopicSpec, partition: int, offset: int, fault: str) -> VerificationError:
    return VerificationError(
        f"the copy failed its verification: the record at offset {offset} of partition {partition} of {spec.name!r} in "
        f"the target {fault}. The source is as it was. Make sure that nothing else writes to the target, empty it, and "
        "start again"
    )
