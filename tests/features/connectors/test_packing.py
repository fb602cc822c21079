"""Large and encrypted events, through connectors."""

import json

from tests.core.packing.people import records
from tidings import App, Topic
from tidings.connectors import BrokerMessage, Sink, Source
from tidings.engines.conformance.support.waiting import until
from tidings.testing import Harness

from .shop import Order, dead

scans = Topic("scans", bytes, key=len, erasable=True)
DATA = b"a" * 2_000_000


async def test_a_large_message_comes_from_a_source_and_goes_to_a_sink_as_it_was():
    app = App("app", blobs="file:///never/used")
    source = Source(app, "rabbitmq://127.0.0.1/in", scans, name="in")
    sink = Sink(app, scans, "rabbitmq://127.0.0.1/out", name="out", start="beginning")
    async with Harness(app) as harness:
        await harness.deliver(source, DATA)
        assert [it.body == DATA for it in await harness.sent(sink)] == [True]


async def test_a_source_reads_another_engines_large_and_encrypted_events(sqlite_url, tmp_path):
    there = f"sqlite:///{tmp_path / 'there.db'}"
    async with App("there", there, blobs=(tmp_path / "theirs").as_uri()) as other:
        await other.publish(scans, DATA)
    app, seen = App("here", sqlite_url, blobs=(tmp_path / "ours").as_uri()), []
    Source(app, f"{there}?topic=scans", scans, name="in")
    app.subscribe(scans, name="see")(lambda data: seen.append(data == DATA))
    async with app.running():
        assert await until(lambda: seen) == [True]


async def test_a_sources_dead_letters_are_encrypted_and_are_erased_with_their_key(url, unique, tmp_path):
    there, app = f"sqlite:///{tmp_path / 'there.db'}", App(unique("clinic"), url, rebalance_delay=0)
    misfits = [{"id": "ann", "step": "secret"}, {"id": "bob", "step": "secret"}, {"step": "secret"}]
    async with App("there", there) as other:
        await other.publish_many(Topic("old", dict, partitions=1), misfits)
    visits, bills = (Topic(unique(it), Order, key="id", partitions=1, erasable=True) for it in ("visits", "bills"))
    Source(app, f"{there}?topic=old", visits, name="in")
    Source(app, f"{there}?topic=old", bills, name="other")
    unread = f"tidings.unread.{app.name}.in"

    async def letters_of(source, count):
        return {it.key: json.loads(it.data) for it in await dead(count, app, source)}

    async with app.running():
        assert await letters_of("in", 3) == await letters_of("other", 3) == {it.get("id"): it for it in misfits}
        assert not any(b"secret" in it.value for it in await records(app, unread))
        letters = [it for it in await records(app, "tidings.dead") if it.key.startswith(app.name.encode())]
        assert letters and not any(b"secret" in it.value for it in letters)

        assert (await app.admin.erase(visits.name, "ann")).dead_letters == 1
        assert (await letters_of("in", 2)).keys() == {"bob", None}
        assert [json.loads(it.data) async for it in app.admin.events(unread)] == misfits[1:]
        assert (await letters_of("other", 3))["ann"] == misfits[0]


async def test_an_encrypted_dead_letter_of_a_source_has_the_events_key_and_can_be_redriven():
    known = {}
    notes = Topic("notes", str, key=lambda text: known[text], erasable=True)
    source = Source(app := App("app"), "rabbitmq://127.0.0.1/in", notes, name="in")
    async with Harness(app) as harness:
        await harness.deliver(source, BrokerMessage(b'"secret"', key="ann"))
        assert [(it.key, it.data) for it in await dead(1, app, "in")] == [("ann", b'"secret"')]
        assert b"secret" not in (await records(app, "tidings.unread.app.in"))[0].value
        known["secret"] = "ann"
        await harness.admin.redrive("app.in")
        await harness.settle()
        assert (await harness.published(notes), await harness.dead_letters()) == (["secret"], [])


async def test_the_parts_of_a_message_that_is_too_large_are_erased_with_the_key_in_its_body():
    source = Source(app := App("app"), "rabbitmq://127.0.0.1/in", scans, name="in")
    async with Harness(app) as harness:
        await harness.deliver(source, BrokerMessage(DATA, key="a group"))
        assert b"".join(it.data for it in await dead(3, app, "in")) == DATA
        assert (await harness.admin.erase("scans", len(DATA))).dead_letters == 3
