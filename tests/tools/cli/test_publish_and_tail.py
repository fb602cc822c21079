import json
import signal
import subprocess

import pytest

from tests.tools.cli.conftest import wait_for
from tidings import Admin, App, EntityTopic, Topic
from tidings.engines.conformance.support.waiting import DEADLINE

SERVICE = """
from dataclasses import dataclass
from tidings import App, Topic

@dataclass
class Order:
    customer: str

orders = Topic("orders", Order, key=lambda order: order.customer.upper(), partitions=2)
app = App("shop", "sqlite:///own.db")
"""


@pytest.fixture
def orders(sqlite_url):
    topic = Topic("orders", dict, key="id", subject="{region}/{id}", partitions=1)
    app = App("shop", sqlite_url)
    return lambda *events, **options: app.sync.publish_many(topic, events, **options)


async def test_tail_into_publish_copies_events_whole_to_another_engine(cli, sqlite_url, url, unique):
    states = EntityTopic("source", dict, key="id", subject="of/{id}")
    async with App("origin", sqlite_url) as app:
        await app.publish(states, {"id": "é\n\u2028", "n": 10**30}, id="first", attributes={"tier": "gold"})
        await app.delete(states, "gone")
    async with App("origin", sqlite_url) as app:
        for data in (b"\xff\x00", b""):
            await app.publish(Topic("source", bytes, key=lambda data: f"k{len(data)}"), data)
        await app.publish(Topic("keyless", type(None)), None)
        originals = [event for name in ("source", "keyless") async for event in app.admin.events(name)]

    lines = cli("tail", "source").stdout + cli("tail", "keyless").stdout
    assert "Published 5 events" in cli("publish", unique("copy"), "--url", url, stdin=lines).stdout
    async with Admin.open(url) as admin:
        copies = [event async for event in admin.events(unique("copy"))]
    assert {it.id: (it.key, it.data, it.attributes) for it in copies} == {
        it.id: (it.key, it.data, it.attributes) for it in originals
    }


def test_publish_names_a_bad_line_and_a_missing_file(cli):
    (cli.folder / "events.jsonl").write_text('{"id": 1}\n{"id": \n')
    assert "line 2: it is not JSON" in cli.refuses("publish", "orders", "events.jsonl", "--key", "id")
    assert "nowhere.jsonl: No such file" in cli.refuses("publish", "orders", "nowhere.jsonl", "--key", "id")
    assert "Start the service once" in cli.refuses("publish", "orders", stdin="{}")


def test_publish_with_the_app_checks_the_type_and_runs_the_key_function(cli):
    (cli.folder / "service.py").write_text(SERVICE)
    command = ("publish", "orders", "--app", "service:app")
    refusal = cli.refuses(*command, stdin='{"customer": "a"}\n{"customer": 5}')
    assert "line 2: it does not fit the topic's type: Expected `str`" in refusal
    cli(*command, stdin='{"customer": "a"}')
    assert [event["partitionkey"] for event in cli.objects("tail", "orders", "--url", "sqlite:///own.db")] == ["A"]


def test_tail_narrows_by_subject_attribute_time_and_number(cli, orders):
    orders({"id": 1, "region": "eu"}, {"id": 2, "region": "us"}, attributes={"tier": "a=b"})
    orders({"id": 3, "region": "eu"})

    def ids(*options):
        return [event["data"]["id"] for event in cli.objects("tail", "orders", *options)]

    assert ids("--subject", "eu/>", "--from", "2h") == [1, 3]
    assert ids("--attribute", "tier=a=b", "--from", "2001-01-01") == [1, 2]
    assert ids("--limit", "2", "--follow") == [1, 2]
    assert ids("--from", "now") == []
    assert "'soon' is not a time" in cli.refuses("tail", "orders", "--from", "soon", status=2)


def test_follow_prints_each_event_as_it_comes(cli, orders):
    orders({"id": 1, "region": "eu"})
    tail = cli.start("tail", "orders", "-f")
    cli.shows('"id":1')
    orders({"id": 2, "region": "eu"})
    cli.shows('"id":2')
    tail.send_signal(signal.SIGINT)
    assert tail.wait(DEADLINE) == 130
    assert [json.loads(line)["partitionkey"] for line in cli.output().splitlines()] == ["1", "2"]


def test_a_closed_pipe_is_no_error(cli, orders):
    orders(*({"id": number, "region": "eu"} for number in range(2000)))
    tail = cli.start("tail", "orders", stdout=subprocess.PIPE)
    with tail.stdout:
        assert json.loads(tail.stdout.readline())["data"]["id"] == 0
    wait_for(lambda: tail.poll() is not None)
    assert (tail.returncode, cli.output()) == (0, "")


def test_text_that_the_locale_lacks_is_escaped(cli, orders, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    orders({"id": "Zoë", "region": "eu"})
    assert r"key=Zo\xeb" in cli.on_terminal("tail", "orders")


def test_a_terminal_gets_progress_and_readable_lines(cli, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    (cli.folder / "events.json").write_text(json.dumps([{"id": "\x1b[2J[red]"}]))
    assert "Publishing to orders" in cli.on_terminal("publish", "orders", "events.json", "--key", "id")
    shown = cli.on_terminal("tail", "orders")
    assert r'key=\x1b[2J[red]  {"id": "\u001b[2J[red]"}' in shown
    assert "\x1b" not in shown
