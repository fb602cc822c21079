"""Only commands tune the garbage collector, and only for apps that gain from it."""

import gc
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tidings
from tidings import App
from tidings.engines.conformance.support.waiting import DEADLINE
from tidings.gateway import Gateway

SERVICE = """
import gc, os
from tidings import App

app = App("service")
{setup}

@app.leader(name="report")
async def report(term):
    print(gc.get_threshold()[0], flush=True)
    os._exit(0)
"""
GATEWAY = "from tidings.gateway import Gateway; Gateway(app, port=0)"
WORKFLOW = """
from tidings import Command
@app.workflow(Command("work", int))
async def run(request, flow): ...
"""
BATCHES = """
from tidings import Topic
@app.subscribe_batch(Topic("orders", dict), name="load")
async def handle(events: list[dict]) -> None: ...
"""
TABLE = """
from tidings import EntityTopic
app.table(EntityTopic("cards", dict, key="id"))
"""
MANY = """
from tidings import Topic
async def handle(event: dict) -> None: ...
for n in range(200):
    app.subscribe(Topic("orders", dict, partitions=1), name=f"s{n}")(handle)
"""


@pytest.mark.parametrize(
    ("setup", "thresholds"),
    [
        (GATEWAY, [50_000]),
        (f"{GATEWAY}; gc.set_threshold(1234)", [1234]),
        (MANY, [50_000]),
        (WORKFLOW, [50_000]),
        (BATCHES, [50_000]),
        (TABLE, [50_000]),
        ("", [700, 2000]),
    ],
)
def test_tidings_run_raises_only_a_default_threshold_and_only_for_http_workflows_or_many_subscriptions(
    tmp_path, sqlite_url, setup, thresholds
):
    (tmp_path / "service.py").write_text(SERVICE.format(setup=setup))
    command = [sys.executable, "-m", "tidings", "run", "service:app", "--url", sqlite_url]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=DEADLINE)
    assert ran.returncode == 0, ran.stderr
    assert int(ran.stdout) in thresholds


async def test_a_gateway_in_another_program_leaves_the_collector_alone(sqlite_url):
    before = gc.get_threshold()
    async with Gateway(App("shop", sqlite_url), port=0).app.running():
        assert gc.get_threshold() == before


def test_only_the_command_line_holds_code_that_tunes_the_collector():
    root = Path(tidings.__file__).parent
    tuning = re.compile(r"\bgc\.(set_threshold|freeze|disable)\b|from gc import|\btune_collector\b")
    found = [path.relative_to(root) for path in root.rglob("*.py") if tuning.search(path.read_text())]
    assert {path.parts[:2] for path in found} == {("_tools", "cli")}
