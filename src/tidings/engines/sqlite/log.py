"""The SQL for topics and events.

Each step of a statement gives up the GIL, and beside a busy event loop it takes milliseconds to get it back. So rows
travel in bulk: many to an INSERT, and joined into one value on the way out.
"""

import time
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, Literal

import apsw
import msgspec

from tidings._base.errors import NotFound, PublishError
from tidings._base.limits import READABLE_BYTES
from tidings._base.model.log import Batch, OutgoingRecord, Record, TopicSpec
from tidings.engines.interface import COUNTED_RECORDS, Size
from tidings.engines.sqlite.schema import OFFSET_BITS
from tidings.engines.truncation import Probe, ProbeRequest
from tidings.engines.unreadable import batch_of_rows, join_rows, read_row

_WORTH_A_QUERY = 64 * 1024  # Bytes of one partition. A small read takes the partitions in turns instead.
_READ_OFFSETS = 4096
_INSERT_ROWS = 64  # Each length is a prepared statement of its own, and 200 of those are cached.
_LAST_PARTITION = 2**31

_Value = int | float | bytes | None

_encode_record = msgspec.msgpack.Encoder().encode


class LogRow(msgspec.Struct, array_like=True):
    """A row of `logs`: one partition of a topic."""

    id: int
    partition: int
    start: int
    next: int
    bytes: int
    time: float
    topic_is_compacted: int

    @property
    def base(self) -> int:
        return self.id << OFFSET_BITS


_decode_logs = msgspec.json.Decoder(list[LogRow]).decode


def logs_of(db: apsw.Connection, topic: str) -> list[LogRow]:
    if logs := _logs_between(db, topic, 0, _LAST_PARTITION):
        return sorted(logs, key=lambda log: log.partition)
    raise NotFound(f"there is no topic {topic!r}")


def _logs_between(db: apsw.Connection, topic: str, first: int, last: int) -> list[LogRow]:
    rows = db.execute(
        """SELECT json_group_array(json_array(id, partition, start, next, bytes, time, topics.compacted))
           FROM logs JOIN topics ON name = topic WHERE topic = ? AND partition BETWEEN ? AND ?""",
        (topic, first, last),
    ).get
    return _decode_logs(rows)


def topics(db: apsw.Connection, names: Sequence[str] | None = None) -> list[TopicSpec]:
    query = "SELECT name, partitions, retention, compacted FROM topics"
    if names is None:
        rows = db.execute(f"{query} ORDER BY name").fetchall()
    else:
        listed = msgspec.json.encode(names).decode()
        rows = db.execute(f"{query} WHERE name IN (SELECT value FROM json_each(?))", (listed,)).fetchall()
    return msgspec.convert(
        [dict(zip(TopicSpec.__struct_fields__, row, strict=True)) for row in rows], list[TopicSpec], strict=False
    )


def create_topics(db: apsw.Connection, specs: Sequence[TopicSpec]) -> None:
    for spec in specs:
        db.execute("INSERT OR IGNORE INTO topics VALUES (?, ?, ?, ?)", msgspec.structs.astuple(spec))
        if db.changes():
            rows = [(spec.name, partition) for partition in range(spec.partitions)]
            db.executemany("INSERT INTO logs (topic, partition) VALUES (?, ?)", rows)


def set_retention(db: apsw.Connection, topic: str, retention: float | None) -> None:
    logs_of(db, topic)
    db.execute("UPDATE topics SET retention = ? WHERE name = ?", (retention, topic))


def repartition(db: apsw.Connection, topic: str, partitions: int) -> None:
    logs = logs_of(db, topic)
    if not any(log.next for log in logs):
        db.execute("UPDATE topics SET partitions = ? WHERE name = ?", (partitions, topic))
        db.execute("DELETE FROM logs WHERE topic = ? AND partition >= ?", (topic, partitions))
        rows = [(topic, partition) for partition in range(len(logs), partitions)]
        db.executemany("INSERT INTO logs (topic, partition) VALUES (?, ?)", rows)


def delete_topic(db: apsw.Connection, topic: str) -> None:
    logs_of(db, topic)
    db.execute("DELETE FROM topics WHERE name = ?; UPDATE logs SET topic = NULL WHERE topic = ?", (topic, topic))


def append(
    db: apsw.Connection, outgoing: Sequence[OutgoingRecord], records: list[Record], now: float
) -> list[int | PublishError]:
    partitions = {each.partition for each in outgoing}
    logs = {
        topic: {log.partition: log for log in _logs_between(db, topic, min(partitions), max(partitions))}
        for topic in {each.topic for each in outgoing}
    }
    results: list[int | PublishError] = []
    values: list[_Value] = []
    grown: dict[int, LogRow] = {}
    for each, record in zip(outgoing, records, strict=True):
        if (log := logs[each.topic].get(each.partition)) is None:
            results.append(PublishError(f"topic {each.topic!r} has been deleted, or lost in a restore"))
            continue
        if log.time < now:
            log.time = now
        record.offset = log.next
        key = record.key if log.topic_is_compacted else None
        tombstone = key is not None and record.value is None
        values += (log.id << OFFSET_BITS | log.next, log.time, log.bytes, key, tombstone, _encode_record(record))
        results.append(log.next)
        grown[log.id] = log
        log.next += 1
        log.bytes += record.size
    _insert(db, "INSERT INTO events VALUES {rows}", 6, values)
    values, changed = [], time.time_ns() // 1000
    for log in grown.values():
        values += (log.id, log.partition, log.next, log.bytes, log.time, changed)
    _insert(db, _UPDATE_LOGS, 6, values)
    return results


# Every row exists, so this inserts none: it is SQLite's cheapest way to give several rows different values.
# The clock is a floor under `changed`, which would otherwise fall when the last log to grow is deleted.
_UPDATE_LOGS = """
INSERT INTO logs (id, partition, next, bytes, time, changed) VALUES {rows} ON CONFLICT (id) DO UPDATE
SET next = excluded.next, bytes = excluded.bytes, time = excluded.time,
    changed = max(excluded.changed, (SELECT max(changed) + 1 FROM logs))
"""


def _insert(db: apsw.Connection, statement: str, columns: int, values: list[_Value]) -> None:
    for first in range(0, len(values), _INSERT_ROWS * columns):
        part = values[first : first + _INSERT_ROWS * columns]
        db.execute(_with_rows(statement, columns, len(part) // columns), part)


@cache
def _with_rows(statement: str, columns: int, rows: int) -> str:
    return statement.format(rows=",".join([f"({','.join('?' * columns)})"] * rows))


_READABLE = f"iif(length(record) > {READABLE_BYTES}, NULL, CAST(record AS BLOB))"
# One statement, so that the log's bounds and its events come from one snapshot. It visits every row within its
# range of ids, so for large events that is cut to about twice as many as are likely to fit.
_FETCH = f"""
WITH log AS MATERIALIZED (
    SELECT id << {OFFSET_BITS} AS base, start, next, bytes FROM logs
    WHERE topic = :topic AND partition = :partition
), first AS MATERIALIZED (
    SELECT id, bytes_before FROM events
    WHERE id >= (SELECT base + :offset FROM log) AND id < (SELECT base + next FROM log) ORDER BY id LIMIT 1
)
SELECT (SELECT start FROM log), (SELECT next FROM log), count(*), CAST(group_concat({_READABLE}, '') AS BLOB)
FROM events
WHERE id >= (SELECT id FROM first) AND bytes_before < (SELECT bytes_before + :bytes FROM first) AND id < (
    SELECT min(id + :offsets, base + next, id + 8 + 2 * :bytes * (base + next - id) / max(1, bytes - bytes_before))
    FROM first, log
)
"""
_ROWS = f"""
SELECT events.id - (logs.id << {OFFSET_BITS}), length(record), {_READABLE} FROM logs JOIN events
ON events.id >= (logs.id << {OFFSET_BITS}) + :offset AND events.id < (logs.id << {OFFSET_BITS}) + :end
WHERE topic = :topic AND partition = :partition ORDER BY events.id LIMIT :count
"""


def fetch(db: apsw.Connection, topic: str, offsets: Mapping[int, int], most_bytes: int) -> list[Batch]:
    batches = []
    left = most_bytes
    share = max(most_bytes // len(offsets), _WORTH_A_QUERY)
    bounds = {"topic": topic, "offsets": _READ_OFFSETS // len(offsets) + 256, "bytes": share}
    for partition, offset in offsets.items():
        start, end, count, joined = db.execute(_FETCH, {**bounds, "partition": partition, "offset": offset}).get
        if end is None:
            logs_of(db, topic)  # Raises NotFound, unless it is only this partition that is gone.
            start = end = offset
        if (records := join_rows(count, joined or b"", offset, end)) is None:
            asked = {"topic": topic, "partition": partition, "offset": offset, "end": end, "count": count}
            batch = batch_of_rows(topic, partition, offset, db.execute(_ROWS, asked))
        else:
            following = records[-1].offset + 1 if records else max(offset, end)
            batch = Batch(partition, offset, following, records, len(joined or b""))
        batch.overtaken = offset < start
        batches.append(batch)
        if (left := left - batch.size) <= 0:
            break
    return batches


_PROBED_BOUNDS = (
    """SELECT json_group_array(json_array(partition, id, start, next, compacted)) FROM logs WHERE topic = ?"""
)
_PROBED_RECORDS = f"""
SELECT asked.key, events.id & ((1 << {OFFSET_BITS}) - 1), length(record), {_READABLE}
FROM json_each(?) AS asked JOIN events ON events.rowid = (
    SELECT rowid FROM events WHERE id >= asked.value ->> 0 AND id < asked.value ->> 1 ORDER BY id LIMIT 1
)
"""


def probe(db: apsw.Connection, topic: str, requests: Mapping[int, ProbeRequest]) -> dict[int, Probe]:
    with db:  # One snapshot, or a record that is swept away meanwhile would seem lost.
        if not (rows := msgspec.json.decode(db.execute(_PROBED_BOUNDS, (topic,)).get)):
            raise NotFound(f"there is no topic {topic!r}")
        probes, asked, spans = {}, [], []
        for partition, log_id, start, end, compacted in rows:
            if request := requests.get(partition):
                probes[partition] = Probe(start, end, compacted)
                base, below = log_id << OFFSET_BITS, min(end, request.below)
                for offset in request.offsets:
                    if 0 <= offset < below:
                        asked.append((partition, offset))
                        spans.append((base + offset, base + below))
        found: list[Any] = db.execute(_PROBED_RECORDS, (msgspec.json.encode(spans).decode(),)).fetchall()
    for index, *row in found:
        partition, offset = asked[index]
        record = read_row(topic, partition, *row)
        probes[partition].found[offset] = (record.offset, record.fingerprint())
    return probes


def locate(db: apsw.Connection, topic: str, when: Literal["start", "end"] | float) -> list[int]:
    logs = logs_of(db, topic)
    if isinstance(when, str):
        return [log.start if when == "start" else log.next for log in logs]
    return [first_since(db, log, when) for log in logs]


def first_since(db: apsw.Connection, log: LogRow, moment: float) -> int:
    low, high = log.start, log.next
    while low < high:
        middle = (low + high) // 2
        stored = db.execute(
            "SELECT time FROM events WHERE id >= ? AND id < ? ORDER BY id LIMIT 1", (log.base + middle, log.base + high)
        ).get
        if stored is None or stored >= moment:
            high = middle
        else:
            low = middle + 1
    return low


def stored_times(db: apsw.Connection, topic: str, places: Sequence[tuple[int, int]]) -> list[float | None]:
    bases = {log.partition: log.base for log in logs_of(db, topic)}
    ids = [bases.get(partition, 0) + offset for partition, offset in places]
    # In whole microseconds, since SQLite's JSON would round a float.
    query = """SELECT json_group_array(json_array(id, CAST(time * 1e6 AS INTEGER)))
               FROM events WHERE id IN (SELECT value FROM json_each(?))"""
    found = dict(msgspec.json.decode(db.execute(query, (msgspec.json.encode(ids).decode(),)).get))
    return [found[id] / 1e6 if id in found else None for id in ids]


def count(db: apsw.Connection, topic: str, offsets: Mapping[int, int]) -> Size:
    events = size = 0
    share = COUNTED_RECORDS // max(1, len(offsets))
    for log in logs_of(db, topic):
        first = max(log.start, offsets.get(log.partition, log.next))
        if first < log.next and log.topic_is_compacted:
            found, found_bytes, last = db.execute(
                """SELECT count(*), total(size), max(id) FROM (
                       SELECT id, length(record) AS size FROM events WHERE id >= ? AND id < ? ORDER BY id LIMIT ?
                   )""",
                (log.base + first, log.base + log.next, share),
            ).get
            events, size = events + found, size + int(found_bytes)
            first = log.next if found < share else last - log.base + 1
        query = "SELECT id, bytes_before FROM events WHERE id >= ? AND id < ? ORDER BY id LIMIT 1"
        if first < log.next and (rest := db.execute(query, (log.base + first, log.base + log.next)).get):
            events, size = events + log.base + log.next - rest[0], size + log.bytes - rest[1]
    return Size(events, size)
