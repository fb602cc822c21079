"""The translation of offsets after copies that were killed part-way, by seeded simulation."""

import random
from bisect import bisect_right
from collections import Counter
from contextlib import closing

import pytest

from tidings._base.model.log import OutgoingRecord
from tidings._core.catalogue.lineage import _Gaps
from tidings._core.log.temp_index import TempIndex
from tidings._core.moving.copier import _runs
from tidings._core.moving.offset_map import SCHEMA, OffsetMap
from tidings._core.moving.progress import HeldKeys, translate
from tidings._core.scheduler.checkpoint import Checkpoint

SOURCES, EVENTS, CHUNK = 3, 40, 20


def copy_with_kills(chance, offsets):
    """Returns each run with its source, in the journal's order, and where each event went.

    As on NATS, partitions share one sequence, and an append stores each key's first record before any key's second.
    A kill leaves the start of an append, and the next move may copy other partitions before it adopts those records.
    """
    keys = {(source, at): b"%d-%d" % (source, chance.randrange(8)) for source in range(SOURCES) for at in range(EVENTS)}
    positions, places, journal = dict.fromkeys(range(SOURCES), 0), {}, []
    while behind := [source for source, position in positions.items() if position < EVENTS]:
        source = chance.choice(behind)
        chunk = list(range(positions[source], min(EVENTS, positions[source] + CHUNK)))
        targets = {at: offsets.destination(source, at, keys[source, at]) for at in chunk}
        adopted = {index: places[source, at][1] for index, at in enumerate(chunk) if (source, at) in places}
        rounds, seen = {}, Counter()
        for at in (at for at in chunk if (source, at) not in places):
            seen[keys[source, at]] += 1
            rounds[at] = seen[keys[source, at]]
        is_killed = chance.random() < 0.4
        for at in sorted(rounds, key=rounds.get)[: chance.randrange(CHUNK) if is_killed else None]:
            places[source, at] = targets[at], len(places) + 1
        if not is_killed:
            outgoing = [OutgoingRecord("orders", keys[source, at], b"", {}, targets[at]) for at in chunk]
            runs = _runs(chunk, outgoing, adopted, [places[source, at][1] for at in rounds])
            offsets.add(source, runs)
            journal += [(source, run) for run in runs]
            positions[source] = chunk[-1] + 1
    return journal, places


@pytest.fixture(params=[SOURCES, 2])
def copies(request):
    """Each has its map, journal and places, and how far a subscription had come in each partition of the source."""

    def generate(index):
        for seed in range(60):
            chance, offsets = random.Random(seed), OffsetMap(index, "orders", SOURCES, request.param)
            yield offsets, *copy_with_kills(chance, offsets), [chance.randrange(EVENTS + 1) for _ in range(SOURCES)]

    with closing(TempIndex(SCHEMA)) as index:
        yield generate(index)


def test_an_event_is_settled_after_a_killed_move_if_and_only_if_it_was_before(copies):
    for offsets, _, places, frontiers in copies:
        moved = translate([Checkpoint(it) for it in frontiers], offsets, HeldKeys({}, {}))
        for (source, at), (target, offset) in places.items():
            is_settled = offset < moved[target].frontier or moved[target].was_settled_before(offset, None)
            assert is_settled == (at < frontiers[source])


def test_what_a_database_had_applied_is_the_same_events_after_a_killed_move(copies):
    for offsets, journal, places, frontiers in copies:
        gaps = [_Gaps(end) for end in offsets.ends]
        for source, run in journal:
            gaps[run.partition].add(run, [0, frontiers[source]])
        for (source, at), (target, offset) in places.items():
            assert (bisect_right(gaps[target].bounds(), offset) % 2 == 1) == (at < frontiers[source])
