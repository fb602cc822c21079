"""A view that sums each key's numbers by the hour, beside the tumbling sum of Quix Streams, which needs Kafka.

Both are timed from the first event until the last sum is stored: ours in a SQLite database that syncs each commit, and
theirs in RocksDB and a changelog topic. Ours also stores a row for each event, by which it knows a duplicate.
"""

import tempfile
from collections import Counter
from datetime import UTC, datetime, timedelta
from functools import partial
from unittest.mock import patch

import sqlalchemy as sa

from benchmarks.backlogs import backlog
from benchmarks.contenders import quix
from benchmarks.results import Target, report
from benchmarks.settings import chosen, sized
from benchmarks.timing import Stopwatch, medians, tuned
from benchmarks.workload import FLAT, NESTED, events, fresh_name
from tidings import App
from tidings._tools.cli.processes.garbage_collector import tune_collector
from tidings.engines.conformance.support.waiting import until
from tidings.sqlalchemy import Database

EVENTS = 50_000
CHECKED_KEYS = 200
HOUR = timedelta(hours=1)


async def run(engine, url, runs):
    if engine != "kafka":
        return
    for shape in chosen(FLAT, NESTED):
        topic, sums = await backlog(url, count := sized(EVENTS), shape), Counter()
        for event in events(count, shape):
            sums[event.key] += event.number
        ours, theirs = await medians(
            runs, partial(view, url, topic, count, sums), quix.measure("tumbling_sum", url, shape, count)
        )
        report(engine, "A windowed view", ours, quix.NAME, theirs, shape=shape, target=Target(2))


async def view(url, topic, count, sums):
    topic.prepare()
    started, folded = [], {}  # The key of each number, in the order of folding. An event may be folded twice.

    def decode(data, decode=topic.codec.decode):
        if not started:  # By the first fold, thousands of events have been read.
            started.append(Stopwatch())
        return decode(data)

    def fold(total, event):
        folded[event.number] = event.key
        return total + event.number

    async def is_right(key):
        now = datetime.now(UTC)
        return sum((await hourly.periods(key, now - 24 * HOUR, now + HOUR)).values()) == sums[key]

    with tempfile.TemporaryDirectory() as folder, patch.object(topic.codec, "decode", decode):
        app, database = App("bench", url), sa.create_engine(f"sqlite:///{folder}/views.db")
        with database.connect() as connection:
            connection.exec_driver_sql("PRAGMA journal_mode = WAL")
        hourly = Database(app, database).view(topic, name=fresh_name(), initial=0, fold=fold, per=HOUR)
        with tuned(tune_collector, app):
            async with app.running():
                await until(lambda: len(folded) == count, interval=0.005)
                await until(lambda: is_right(next(reversed(folded.values()))), interval=0.005)
                timing = started[0].timing(count)
                assert all([await is_right(key) for key in list(sums)[:CHECKED_KEYS]]), "a sum is wrong"
        database.dispose()
    return timing
