"""What readers that stop reading cost a gateway: its growth in memory, and the wait of an unrelated POST."""

import asyncio
import contextlib
import resource
import socket
import sys
import time

import aiohttp
import psutil
import uvloop
from starlette.responses import Response

from benchmarks.workload import fresh_name
from tests.servers.ports import HOST
from tidings import App, Topic
from tidings._tools.cli.processes.garbage_collector import tune_collector
from tidings.gateway import Gateway
from tidings.proxy import Proxy, expose

READERS = 1000
TOTAL_BYTES = 10_000_000
LARGE, SMALL = 800_000, 200
TOKEN = "benchmark"
SECRET = "shared by the gateway and the service"
CASES = [("live", LARGE), ("live", SMALL), ("resumed", LARGE), ("resumed", SMALL), ("proxied", LARGE)]


async def run(engine, url, runs):
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 8 * READERS), most))
    for kind, size in CASES:
        grown, wait = await measure(url, kind, size)
        case = f"{READERS} stalled, {kind}, {size} B"
        print(f"{engine:9}{case:36}grew by {grown / 1e6:.0f} MB; the slowest POST took {wait * 1000:.0f} ms")


async def measure(url, kind, size):
    name = fresh_name()
    async with contextlib.AsyncExitStack() as stack:
        if kind == "proxied":
            await stack.enter_async_context(child("service", url, name))
        process, port = await stack.enter_async_context(child("gateway", url, name))
        app = await stack.enter_async_context(App("bench", url))
        http = aiohttp.ClientSession(f"http://{HOST}:{port}", headers={"authorization": f"Bearer {TOKEN}"})
        await stack.enter_async_context(http)

        async def post():
            began = time.monotonic()
            async with http.post(f"/topics/{name}.other", json={}, raise_for_status=True):
                return time.monotonic() - began

        async def publish():
            events = [{"id": number, "text": "x" * size} for number in range(TOTAL_BYTES // size)]
            await app.publish_many(topic_of(name), events)

        await post()
        await app.publish(topic_of(name), {"id": 0})
        path, headers = f"/{name}" if kind == "proxied" else f"/topics/{name}/events", ""
        if kind == "resumed":
            async with http.get(path) as stream:
                headers = f"Last-Event-ID:{(await stream.content.readline()).decode()[3:-1]}\r\n"
            await publish()
        before, waits, sizes = process.memory_info().rss, [], []

        async def watch():
            while True:
                waits.append(await post())
                sizes.append(process.memory_info().rss)
                await asyncio.sleep(0.02)

        watching = asyncio.create_task(watch())
        for _ in range(READERS):
            peer = stack.enter_context(socket.socket())
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            peer.connect((HOST, port))
            peer.send(f"GET {path} HTTP/1.1\r\nAuthorization: Bearer {TOKEN}\r\n{headers}\r\n".encode())
            await asyncio.sleep(0.001)
        await until_quiet(process)
        if kind == "live":
            await publish()
            await until_quiet(process)
        if watching.done():
            watching.result()
        watching.cancel()
        return max(sizes) - before, max(waits)


async def until_quiet(process):
    process.cpu_percent()
    while True:
        await asyncio.sleep(1)
        if process.cpu_percent() < 12:
            return


@contextlib.asynccontextmanager
async def child(kind, url, name):
    command = sys.executable, "-m", "benchmarks.streams", kind, url, name
    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    try:
        yield psutil.Process(process.pid), int(await process.stdout.readline())
    finally:
        process.kill()
        await process.wait()


def topic_of(name):
    return Topic(name, dict, key="id")


async def gateway(url, name):
    edge = Gateway(app := App("bench", url), port=0)
    topics = {"subscribe": [topic_of(name)], "publish": [Topic(f"{name}.other", dict)]}
    edge.product("bench", tokens=[TOKEN], streams=2 * READERS, **topics)
    Proxy(edge, public=True, secret=SECRET, timeout=120)
    async with app.running():
        print(edge.url.rpartition(":")[2], flush=True)
        await asyncio.Event().wait()


async def service(url, name):
    from fastapi import FastAPI

    (api := FastAPI()).get(f"/{name}")(lambda: Response(b"x" * LARGE))
    expose(app := App(name, url), api, secret=SECRET)
    async with app.running():
        print(0, flush=True)
        await asyncio.Event().wait()


if __name__ == "__main__":
    tune_collector()  # As `tidings run` does.
    uvloop.run({"gateway": gateway, "service": service}[sys.argv[1]](*sys.argv[2:]))
