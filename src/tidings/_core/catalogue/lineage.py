"""A topic's lineage: the moves that its events have come through, for those who kept its earlier offsets elsewhere."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from contextlib import aclosing

from msgspec import Struct

from tidings._base.model.formats import Format
from tidings._core.catalogue.catalogue import EntryKind
from tidings._core.log.move_journal import Copied, Run, Started, read_journal
from tidings.engines.interface import Engine


class Hop(Struct, frozen=True):
    """One move, backup, restore or repartition of a topic."""

    move: str
    incarnation: str | None  # The topic's, before.
    partitions: int  # As many as it had before.
    ends: list[int]  # Afterwards, by partition: the events below these were copied.
    is_whole: bool  # Retention had removed none of its events.
    stamps: dict[str, list[int]] = {}  # By subscription and earlier partition: `Checkpoint.stamp`.


# By topic, oldest first.
LINEAGE = EntryKind("topic.lineage", Format("lineage entry", 1, list[Hop]))


# For each partition: the first offset of each span, and the one after its last.
Spans = list[list[int]]


async def spans_after(engine: Engine, topic: str, hop: Hop, before: Sequence[Spans]) -> list[Spans]:
    """Where the events of these spans from before the hop lie now.

    Each partition's first span begins with its first event, and is empty if that one lay in none.
    """
    gaps = [[_Gaps(end) for end in hop.ends] for _ in before]
    async with aclosing(read_journal(engine, hop.move)) as entries:
        async for entry in entries:
            if entry.topic == topic and isinstance(entry, Started):
                gaps = [[_Gaps(end) for end in hop.ends] for _ in before]
            elif entry.topic == topic and isinstance(entry, Copied) and entry.partition < hop.partitions:
                for spans, found in zip(before, gaps, strict=True):
                    for run in entry.runs:
                        if run.partition < len(found):  # Otherwise it is of a try that was given up.
                            found[run.partition].add(run, spans[entry.partition])
    return [[it.bounds() for it in found] for found in gaps]


class _Gaps:
    """The stretches of one partition whose events lay in no span. A killed move may have noted them out of order."""

    def __init__(self, end: int) -> None:
        self._first = self._end = end
        self._gaps: list[int] = []  # The first offset of each, and the one after its last.
        self._reach = 0  # All that was added lies below this.
        self._is_open = False  # Whether it ends in a gap.

    def add(self, run: Run, bounds: Sequence[int]) -> None:
        self._first = min(self._first, run.first)
        for first, after, is_within in run.split(bounds):
            is_next, is_gap = first >= self._reach, not is_within
            self._set(self._reach if is_next and is_gap and self._is_open else first, after, is_gap)
            if is_next:
                self._reach, self._is_open = after, is_gap

    def bounds(self) -> list[int]:
        return [self._first, *self._gaps, max([self._end, *self._gaps[-1:]])]

    def _set(self, first: int, after: int, is_gap: bool) -> None:
        low, high = bisect_left(self._gaps, first), bisect_right(self._gaps, after)
        self._gaps[low:high] = [first] * (low % 2 != is_gap) + [after] * (high % 2 != is_gap)
