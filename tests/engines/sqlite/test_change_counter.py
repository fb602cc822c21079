"""The column `logs.changed`, by which other processes, of any release, learn of an append."""

from contextlib import closing
from types import SimpleNamespace

import apsw
import pytest

from tidings._base.model.log import OutgoingRecord, Record, TopicSpec
from tidings.engines.sqlite import log, schema

SECOND = 1_000_000


@pytest.fixture
def db(database):
    schema.prepare(database, 60, create=True)
    with closing(schema.open_connection(database, 60)) as db:
        log.create_topics(db, [TopicSpec(name, 1, None, False) for name in "abc"])
        yield db


@pytest.fixture
def append(db, monkeypatch):
    def append(topic, microseconds):
        """Returns the topics that a watcher, which had seen all before, finds to have grown."""
        monkeypatch.setattr(log, "time", SimpleNamespace(time_ns=lambda: microseconds * 1000))
        seen = db.execute("SELECT max(changed) FROM logs").get
        log.append(db, [OutgoingRecord(topic, None, b"1", {}, 0)], [Record.of(0, None, b"1", {})], 0.0)
        return [name for (name,) in db.execute("SELECT topic FROM logs WHERE changed > ?", (seen,))]

    return append


@pytest.mark.parametrize("step", [1, 0, -1, 60 * SECOND, -60 * SECOND])
def test_each_append_is_noticed_however_the_clock_moves(append, step):
    for number, topic in enumerate("abcaab"):
        assert append(topic, 1000 * SECOND + number * step) == [topic]


def test_an_append_is_noticed_when_the_last_was_swept_away_and_the_clock_set_back(db, append):
    append("a", 1000 * SECOND)
    append("b", 2000 * SECOND)
    db.execute("DELETE FROM events WHERE rowid = (SELECT max(rowid) FROM events)")
    assert append("c", 1500 * SECOND) == ["c"]
    assert append("a", 1500 * SECOND + 1) == ["a"]


def test_steady_appends_take_no_more_steps_in_a_file_with_more_topics(db, append):
    def steps_of_append(microseconds):
        steps = []
        db.trace_v2(apsw.SQLITE_TRACE_PROFILE, steps.append)
        append("a", microseconds)
        db.trace_v2(0)
        return sum(it["stmt_status"]["SQLITE_STMTSTATUS_VM_STEP"] for it in steps if it["sql"].split()[0] == "INSERT")

    append("b", SECOND)
    among_few = steps_of_append(SECOND + 1)
    with db:
        log.create_topics(db, [TopicSpec(f"other{number}", 12, None, False) for number in range(100)])
    assert 0 < steps_of_append(SECOND + 2) < among_few + 100
