"""Cancelling delays that pass through an outbox."""

import contextlib
import random
import re
from datetime import timedelta

import pytest

from tests.features.database.banks import Moved, Undone
from tests.features.database.reading import on_sqlite, with_sync
from tests.features.site import Site
from tidings import App, ConfigurationError, InvalidEvent
from tidings._base.model.delays import CANCELLATIONS, DELAYS
from tidings._features.database.sender import Sender
from tidings._features.database.store import DatabaseError
from tidings.testing import Harness


@pytest.fixture
def site(sqlite_url):
    return Site(sqlite_url)


def cancel(bank, tx, topic, id):
    bank.db.cancel_delayed(*([tx.session] if hasattr(tx, "session") else []), topic, id)


async def cents(harness, topic):
    return [event.cents for event in await harness.published(topic)]


def listener(topic):
    app = App("listener")
    app.subscribe(topic, name="listen")(lambda event: None)
    return app


async def test_a_cancellation_counts_if_and_only_if_it_commits_and_only_for_earlier_delays(open_bank, moved):
    bank = open_bank()

    def work(tx):
        cancel(bank, tx, moved, "relayed")
        with contextlib.suppress(Undone), tx.savepoint():
            cancel(bank, tx, moved, "kept")
            raise Undone
        tx.publish(moved, Moved("a", -2), id=7, delay=20)
        cancel(bank, tx, moved, 7)
        tx.publish(moved, Moved("a", 2), id=7, delay=20)

    async with Harness(bank.app) as harness:
        await bank.publish(moved, Moved("a", -1), id="relayed", delay=10)
        await bank.publish(moved, Moved("a", 1), id="kept", delay=10)
        await harness.settle()
        await bank.transact(work)
        await harness.advance(20)
        assert await cents(harness, moved) == [1, 2]


@on_sqlite
async def test_a_bad_topic_or_id_is_refused_at_once(open_bank, moved):
    bank = open_bank()
    with pytest.raises(ConfigurationError, match="needs a Topic"):
        await bank.transact(lambda tx: cancel(bank, tx, moved.name, "id"))
    with pytest.raises(InvalidEvent, match="'id' must be a string"):
        await bank.transact(lambda tx: cancel(bank, tx, moved, None))


@on_sqlite
@with_sync
async def test_a_cancellation_waits_weeks_for_the_relay_and_is_gone_after_a_month(open_bank, moved, site):
    site.adopt((bank := open_bank()).app)
    await bank.publish(moved, Moved("a", -1), id="cancelled", delay=60)
    await bank.publish(moved, Moved("a", 1), id="kept", delay=60)
    async with site.running(other := listener(moved)) as harness:
        await other.cancel_delayed(moved, "cancelled")
        await harness.advance(timedelta(days=29))
    async with site.running(bank.app) as harness:
        assert await cents(harness, moved) == [1]
        await harness.advance(timedelta(days=2))
        await harness.admin.connection.engine.tidy()
        assert [event for spec in (DELAYS, CANCELLATIONS) async for event in harness.admin.events(spec.name)] == []


@with_sync
async def test_a_delay_that_is_older_than_the_cancellations_waits_for_an_operator(open_bank, moved, site):
    site.adopt((bank := open_bank()).app)
    for number, id in enumerate(["forgotten", "wanted", "cancelled here", "cancelled later"]):
        await bank.publish(moved, Moved(id, number), id=id, delay=timedelta(days=60))
    await bank.publish(moved, Moved("plain", 9))
    async with site.running(other := listener(moved)) as harness:
        await other.cancel_delayed(moved, "forgotten")
        site.skip(31 * 86_400)
        await harness.admin.connection.engine.tidy()
    await bank.transact(lambda tx: cancel(bank, tx, moved, "cancelled here"))
    async with site.running(bank.app) as harness:
        await bank.app.cancel_delayed(moved, "cancelled later")
        await harness.advance(60)
        forgotten, wanted = (await bank.db.outbox()).refused
        assert (forgotten.id, wanted.id) == ("forgotten", "wanted")
        await bank.rows(re.search("`(UPDATE .*?)`", wanted.reason)[1])
        await bank.rows(re.search("`(DELETE .*?)`", forgotten.reason)[1])
        await harness.advance(60)
        await harness.advance(timedelta(days=30))
        assert await cents(harness, moved) == [9, 1]


@on_sqlite
@with_sync
async def test_a_delay_of_any_age_is_sent_if_nothing_was_ever_cancelled(open_bank, moved, site):
    site.adopt((bank := open_bank()).app)
    await bank.publish(moved, Moved("a", 1), delay=60)
    site.skip(365 * 86_400)
    async with site.running(bank.app) as harness:
        assert await cents(harness, moved) == [1]


@on_sqlite
@with_sync
@pytest.mark.parametrize("delay", [1, 86_400])
async def test_a_cancellation_catches_a_delay_that_the_relay_is_about_to_send(open_bank, moved, monkeypatch, delay):
    bank, send = open_bank(), Sender.send

    async def cancel_first(sender, shipment):
        monkeypatch.undo()
        await bank.app.cancel_delayed(moved, "x")
        await send(sender, shipment)

    async with Harness(bank.app) as harness:
        monkeypatch.setattr(Sender, "send", cancel_first)
        await bank.publish(moved, Moved("a", -1), id="x", delay=delay)
        await harness.advance(delay)
        assert await cents(harness, moved) == []


@on_sqlite
@with_sync
async def test_an_overdue_delay_is_caught_by_a_cancellation_far_behind_it_in_the_outbox(open_bank, moved, site):
    site.adopt((bank := open_bank()).app)
    await bank.publish(moved, Moved("a", -1), id="x", delay=1)
    await bank.publish(moved, *(Moved("a", 1) for _ in range(2500)))
    await bank.transact(lambda tx: cancel(bank, tx, moved, "x"))
    site.skip(60)
    async with site.running(bank.app) as harness:
        assert set(await cents(harness, moved)) == {1}


@on_sqlite
@with_sync
async def test_delays_are_released_while_the_database_is_away(open_bank, moved, monkeypatch):
    def away(*arguments, **options):
        raise DatabaseError("it is away")

    async with Harness(open_bank().app) as harness:
        await harness.publish(moved, Moved("a", 1), delay=1)
        monkeypatch.setattr("tidings._features.database.cancellations._staged_cancellations", away)
        await harness.advance(1)
        assert await cents(harness, moved) == [1]


@on_sqlite
@with_sync
async def test_rows_that_a_relay_sends_twice_cancel_no_later_delay(open_bank, moved, site):
    site.adopt((bank := open_bank()).app)
    await bank.transact(lambda tx: (cancel(bank, tx, moved, "x"), tx.publish(moved, Moved("a", 1), id="x", delay=60)))
    await bank.rows("CREATE TABLE copy AS SELECT * FROM tidings_outbox")
    async with site.running(bank.app) as harness:
        await bank.rows("INSERT INTO tidings_outbox SELECT * FROM copy ORDER BY id LIMIT 1")
        await harness.advance(60)
        assert await cents(harness, moved) == [1]
    await bank.rows("DROP TABLE copy")


@on_sqlite
@with_sync
@pytest.mark.parametrize("seed", range(3))
async def test_any_mix_of_direct_and_staged_calls_cancels_exactly_the_earlier_delays(open_bank, moved, site, seed):
    chance, pending = random.Random(seed), {}
    site.adopt((bank := open_bank()).app)
    for turn in range(6):
        app = chance.choice([bank.app, listener(moved)])  # The relay runs, or only a releaser does.
        async with site.running(app, settled=False) as harness:
            for number in range(turn * 25, turn * 25 + 25):
                id, staged = str(chance.randrange(12)), chance.random() < 0.5
                if chance.random() < 0.6:
                    await (bank if staged else app).publish(moved, Moved("a", number), id=id, delay=86_400)
                    pending.setdefault(id, []).append(number)
                    continue
                pending.pop(id, None)
                if staged:
                    await bank.transact(lambda tx, id=id: cancel(bank, tx, moved, id))
                else:
                    await app.cancel_delayed(moved, id)
            await harness.advance(chance.choice([0, 1, 3600]))
    site.skip(86_400)
    async with site.running(bank.app) as harness:
        assert sorted(await cents(harness, moved)) == sorted(n for numbers in pending.values() for n in numbers)


async def test_a_timer_is_reset_only_by_a_commit_and_an_inbox_applies_each_time_that_it_goes_off(open_bank, moved):
    bank, applied = open_bank(), []
    bank.subscribe(moved, lambda event, tx, message: applied.append(event.cents), name="idle")

    def undone(tx):
        with contextlib.suppress(Undone), tx.savepoint():
            tx.publish(moved, Moved("a", -1), id="a", delay=10, replace=True)
            raise Undone

    async with Harness(bank.app) as harness:
        for round in (1, 2):
            await bank.publish(moved, Moved("a", 0), Moved("a", round), id="a", delay=10, replace=True)
            await bank.transact(undone)
            await harness.advance(10)
    assert applied == [1, 2]


@on_sqlite
@with_sync
@pytest.mark.parametrize("staged", [False, True])
async def test_a_timer_replaces_a_delay_that_is_overdue_in_the_outbox(open_bank, moved, site, staged):
    site.adopt((bank := open_bank()).app)
    await bank.publish(moved, Moved("a", -1), id="a", delay=1)
    async with site.running(other := listener(moved)) as harness:
        await (bank if staged else other).publish(moved, Moved("a", 1), id="a", delay=60, replace=True)
        await harness.advance(3600)
    async with site.running(bank.app) as harness:
        assert await cents(harness, moved) == [1]
