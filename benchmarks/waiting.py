"""What a million waiting runs cost a worker, and how soon another resumes those that are due when it is killed.

Starting a million runs would take minutes, so 5,000 are started, and the rest are stored as copies of one of those.
"""

import asyncio
import os
import random
import time
from contextlib import asynccontextmanager

from msgspec.structs import replace

from benchmarks.processes import Child
from benchmarks.workload import fresh_name
from tidings import App, Command
from tidings._features.workflows.chain import Chain
from tidings._features.workflows.store import WorkflowStore
from tidings._tools.cli.processes.garbage_collector import tune_collector
from tidings.extend import Client

WAITING, DUE = int(os.environ.get("TIDINGS_BENCH_WAITING", 1_000_000)), 1000
STARTED = min(WAITING, 5000)
YEAR = 365 * 86_400
SECONDS = 10
# Enough for the runs that are to fall due to have begun their sleep.
LEAD = 4


def declare(name):
    """A request is the time at which its run is to wake."""
    return Command(name, float)


async def serve(parent, url, name):
    app = App(name, url)

    @app.workflow(declare(name), concurrency=1000)
    async def run(due, flow):
        await flow.sleep(max(0, due - flow.now().timestamp()))

    tune_collector(app)  # As `tidings run` does.
    async with app.running():
        parent.tell("running")
        await parent.done()


@asynccontextmanager
async def running_worker(url, name):
    async with Child(serve, url, name) as worker:
        await worker.heard()
        yield worker


async def store_copies(app, name, id, count):
    store = WorkflowStore(Client.of(app.admin), name)
    await store.open()
    await store.replica.catch_up()
    model = store.index.chain(id.encode()).state
    await store.close()
    [sleep] = model.open.values()

    def copy(id):
        chain = Chain(id.encode(), [])
        chain.state.put_run(replace(model.run, id=id))
        for step in model.steps.items():
            chain.state.put_step(*step)
        return chain.commit(1, sleep.due).records[0]

    await store.client.write_many(store.history, (copy(fresh_id()) for _ in range(count)), partition=0)


def fresh_id():
    return random.randbytes(16).hex()


async def until_idle(worker):
    while await asyncio.to_thread(worker.usage.cpu_percent, 2) > 10:
        pass


async def run(engine, url, runs):
    command = declare(name := fresh_name())

    async def send(count, due, prefix):
        ids = iter(range(count))
        await app.publish_many(command.topic, (due for _ in range(count)), id=lambda _: f"{prefix}{next(ids)}")
        while any([(await app.admin.subscription(f"{name}.{it}")).backlog for it in ("sent", "runs")]):
            await asyncio.sleep(0.25)

    async def take_over(worker, what, successor):
        """The runs fall due just as their worker is killed."""
        await send(DUE, due := time.time() + LEAD, what)
        operations = [app.operation(command, f"{what}{number}") for number in range(DUE)]
        await asyncio.gather(*(it.status() for it in operations))  # So that this process has read their updates.
        await asyncio.sleep(max(0, due - 0.1 - time.time()))
        worker.usage.kill()
        began = time.monotonic()
        async with successor as taker:
            await asyncio.gather(*(it.result() for it in operations))
            took, megabytes = time.monotonic() - began, taker.usage.memory_info().rss / 1e6
        print(f"{engine:9}{what:28}{DUE:,} due runs ended {took:.1f} s after the kill; {megabytes:.0f} MB", flush=True)

    @asynccontextmanager
    async def already(worker):
        yield worker

    async with App("publisher", url) as app, running_worker(url, name) as first:
        began = time.monotonic()
        await send(STARTED, time.time() + YEAR, "waiting")
        print(f"{engine:9}{'starting runs that wait':28}{STARTED / (time.monotonic() - began):,.0f}/s", flush=True)
        await store_copies(app, name, "waiting0", WAITING - STARTED)
        await until_idle(first)
        first.usage.cpu_percent()
        await asyncio.sleep(SECONDS)
        use = f"{first.usage.cpu_percent():.1f}% of a core, {first.usage.memory_info().rss / 1e6:.0f} MB"
        print(f"{engine:9}{f'{WAITING:,} waiting runs':28}{use}", flush=True)
        async with running_worker(url, name) as second:
            await until_idle(second)  # It reads the history.
            await take_over(first, "a running worker takes over", already(second))
            await take_over(second, "a new worker takes over", running_worker(url, name))
