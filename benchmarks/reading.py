"""Reading a topic without a subscription, beside the plain drain: loading a table, and `tidings tail` into a pipe."""

import asyncio
import subprocess
import sys
from functools import partial

import msgspec
import psutil

from benchmarks.backlogs import backlog, beside_the_drain
from benchmarks.results import Target
from benchmarks.settings import chosen, sized
from benchmarks.timing import Stopwatch, check_total, tuned
from benchmarks.workload import FLAT, NESTED, fresh_name
from tidings import App, EntityTopic
from tidings._tools.cli.processes.garbage_collector import tune_collector

EVENTS = 50_000


class Data(msgspec.Struct):
    number: int


class Printed(msgspec.Struct):
    data: Data


async def run(engine, url, runs):
    count = sized(EVENTS)
    for shape in chosen(FLAT, NESTED):
        entities = EntityTopic(fresh_name(), shape.type, key="key")
        async with App("bench", url) as app:
            await app.publish_many(entities, (shape.make(f"key-{number}", number) for number in range(count)))
        topic = await backlog(url, count, shape)
        paths = {
            "Loading a table": (partial(load, url, entities, count), Target(0.5)),
            "`tidings tail`": (partial(asyncio.to_thread, tail, url, topic, count), Target(0.5)),
        }
        await beside_the_drain(engine, url, runs, shape, paths)


async def load(url, topic, count):
    """The whole of the first `catch_up`, in an app that is connected."""
    table = (app := App("bench", url)).table(topic)
    async with app:
        await app.admin.topic(topic.name)
        with tuned(tune_collector, app):
            stopwatch = Stopwatch()
            await table.catch_up()
            timing = stopwatch.timing(count)
        check_total(sum(entity.number for entity in table.values()), count)
    return timing


def tail(url, topic, count):
    """From the first output to the last, with the CPU of the command's process."""
    command = sys.executable, "-m", "tidings", "tail", topic.name, "--url", url
    with subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0) as process:
        usage, chunks = psutil.Process(process.pid), iter(partial(process.stdout.read, 1 << 20), b"")
        output = [next(chunks, b"")]
        stopwatch = Stopwatch(lambda: sum(usage.cpu_times()[:2]))
        lines = untimed = output[0].count(b"\n")
        while lines < count and (chunk := next(chunks, None)):
            output.append(chunk)
            lines += chunk.count(b"\n")
        timing = stopwatch.timing(count - untimed)
        output.extend(chunks)
    check_total(sum(it.data.number for it in msgspec.json.Decoder(Printed).decode_lines(b"".join(output))), count)
    return timing
