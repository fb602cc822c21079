"""Load from wrk, and the servers that take it, each in a process of its own."""

import asyncio
import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

import psutil
import uvicorn
import uvloop
from fastapi import FastAPI
from pydantic import BaseModel
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from benchmarks.results import Timing
from benchmarks.workload import FLAT, SHAPES, encode, events, fresh_name
from tests.servers.ports import HOST, reserve_port
from tidings import App, Topic
from tidings._tools.cli.processes.garbage_collector import tune_collector
from tidings.gateway import Gateway
from tidings.proxy import Proxy, expose

CONNECTIONS = 64
TOKEN = "benchmark"
SECRET = "shared by the gateway and the service"

SCRIPT = """
local bodies, count, run = {%s}, 0, "%s"
local headers = {["Content-Type"] = "application/json", ["Authorization"] = "Bearer %s"}
function request()
  count = count + 1
  if run ~= "" then headers["Idempotency-Key"] = run .. count end
  return wrk.format("POST", nil, headers, bodies[count %% #bodies + 1])
end
function done(summary)
  local e = summary.errors
  print(summary.requests, summary.duration, e.connect + e.read + e.write + e.status + e.timeout)
end
"""


async def load(process, base, path, seconds, shape=FLAT, keyed=False):
    """Gives the Timing, with the CPU of the server and its children, and the number of answers. All must succeed."""
    if not shutil.which("wrk"):
        raise RuntimeError("this suite needs wrk: apt-get install wrk")
    bodies = ",".join(json.dumps(encode(event).decode(), ensure_ascii=False) for event in events(shape.keys, shape))
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "post.lua")).write_text(
            SCRIPT % (bodies, fresh_name() if keyed else "", TOKEN), "utf-8"
        )
        options = ["-t1", f"-c{CONNECTIONS}", f"-d{seconds}s", "--timeout", "10s", "-s", script]
        before = _cpu(process)
        wrk = await asyncio.create_subprocess_exec("wrk", *options, base + path, stdout=asyncio.subprocess.PIPE)
        output = (await wrk.communicate())[0].decode()
    requests, microseconds, errors = map(float, output.splitlines()[-1].split())
    if errors or not requests:
        raise RuntimeError(f"wrk met errors:\n{output}")
    return Timing(requests / microseconds * 1e6, (_cpu(process) - before) / requests * 1e6), requests


def _cpu(process):
    return sum(sum(each.cpu_times()[:2]) for each in [process, *process.children()])


@contextlib.asynccontextmanager
async def server(kind, url, topic, shape=FLAT):
    with reserve_port() as reservation:
        port = reservation.getsockname()[1]
        process = await _start(kind, url, topic, port, shape)
        try:
            while not await _listens(port):
                if process.returncode is not None:
                    raise RuntimeError(f"the {kind} server did not start")
                await asyncio.sleep(0.05)
            yield psutil.Process(process.pid), f"http://{HOST}:{port}"
        finally:
            with contextlib.suppress(ProcessLookupError, psutil.NoSuchProcess):
                for child in psutil.Process(process.pid).children():
                    child.kill()
                process.kill()
            await process.wait()


def _start(kind, url, name, port, shape, **options):
    return asyncio.create_subprocess_exec(
        sys.executable, "-m", "benchmarks.http_load", kind, url, name, str(port), shape.name, **options
    )


async def _listens(port):
    try:
        _, writer = await asyncio.open_connection(HOST, port)
    except OSError:
        return False
    writer.close()
    return True


async def gateway(url, name, port, shape):
    app, topic = App("bench", url), Topic(name, shape.type, key="key")
    Gateway(app, port=port).product("bench", publish=[topic], tokens=[TOKEN])
    async with app:
        await app.publish(topic, next(events(1, shape)))  # Creates whatever is needed.
        async with app.running():
            await asyncio.Event().wait()


async def starlette(url, name, port, shape):
    decode = shape.decoder()

    async def parse(request):
        return JSONResponse({"id": decode(await request.body()).key}, 202)

    await _serve(Starlette(routes=[Route("/topics/{topic}", parse, methods=["POST"])]), port)


async def proxy(url, name, port, shape):
    child = await _start("service", url, name, port, shape, stdout=asyncio.subprocess.PIPE)
    if not await child.stdout.readline():
        sys.exit("the service did not start")
    app = App("bench", url)
    Proxy(Gateway(app, port=port), tokens=[TOKEN], secret=SECRET)
    async with app.running():
        await asyncio.Event().wait()


async def service(url, name, port, shape):
    expose(app := App(name, url), _api(name), secret=SECRET)
    async with app.running():
        print("running", flush=True)
        await asyncio.Event().wait()


async def fastapi(url, name, port, shape):
    await _serve(_api(name), port)


def _api(name):
    api = FastAPI()

    class Keyed(BaseModel):
        key: str

    @api.post(f"/{name}")
    async def echo(event: Keyed) -> Keyed:
        return event

    return api


async def _serve(app, port):
    options = {"log_level": "warning", "access_log": False, "proxy_headers": False, "server_header": False}
    await uvicorn.Server(uvicorn.Config(app, HOST, port, http="httptools", **options)).serve()


if __name__ == "__main__":
    kind, url, name, port, shape = sys.argv[1:]
    servers = {each.__name__: each for each in (gateway, starlette, proxy, service, fastapi)}
    if kind in ("gateway", "proxy", "service"):
        tune_collector()  # As `tidings run` does.
    uvloop.run(servers[kind](url, name, int(port), SHAPES[shape]))
