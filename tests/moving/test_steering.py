"""Repartition, rename and seek."""

import asyncio
import itertools
from datetime import UTC, datetime

import pytest

from tests.moving.shop import ORDERS, Order, Shop, contents, publish
from tidings import Admin, App, ConfigurationError, NotFound, PublishError
from tidings._base.model.keys import partition_of
from tidings._core.moving import repartition
from tidings._core.moving.state import State
from tidings.engines.conformance.support.waiting import until

KEYS = [f"k{n}" for n in range(12)]


async def test_a_topic_is_repartitioned_under_running_workers_and_publishers(empty_url):
    shop, sent = Shop(empty_url, rejects={("held", 0)}, on_dead="hold"), {key: [] for key in KEYS}
    await publish(empty_url, ["held"], range(3))
    stopping, unknown = asyncio.Event(), set()

    async def keep_publishing(app, key):
        for n in itertools.count():
            if stopping.is_set():
                return
            try:
                await app.publish(ORDERS, Order(key, n))
                sent[key].append(n)
            except PublishError as error:
                assert "repartitioned" in str(error)
                if error.maybe_stored:
                    unknown.add((key, n))
            await asyncio.sleep(0.05)

    async with shop.app.running(), App("till", empty_url) as app, Admin.open(empty_url) as admin:
        async with asyncio.TaskGroup() as group:
            for key in KEYS:
                group.create_task(keep_publishing(app, key))
            await until(lambda: shop.count > 50)
            await admin.repartition("orders", 8)
            count = shop.count
            await until(lambda: shop.count > count + 50)
            stopping.set()
        await shop.backlog_is(2)
        assert [it.key async for it in admin.dead_letters(shop.name)] == ["held"]
        await admin.discard(shop.name)
        await shop.backlog_is(0)
        assert all([it.partition == partition_of(it.key, 8) async for it in admin.events("orders")])
        assert not [it.name for it in await admin.topics(internal=True) if "staging" in it.name]
    assert shop.handled.pop("held") == [1, 2]
    for key in KEYS:
        assert shop.handled[key] == sorted({*sent[key], *(n for n in shop.handled[key] if (key, n) in unknown)})


async def test_a_repartition_that_fails_with_the_topic_half_back_goes_on(sqlite_url, monkeypatch):
    await publish(sqlite_url, KEYS, range(3))
    await Shop(sqlite_url).run()
    await publish(sqlite_url, KEYS, range(3, 5))
    events, write, writes = await contents(sqlite_url), State.write, []

    async def failing(*arguments):
        await write(*arguments)
        writes.append(1)
        if len(writes) == 2:
            raise RuntimeError

    monkeypatch.setattr(State, "write", failing)
    async with Admin.open(sqlite_url) as admin:
        with pytest.raises(RuntimeError):
            await admin.repartition("orders", 2)
        with pytest.raises(PublishError, match="tidings repartition orders 2"):
            await publish(sqlite_url, KEYS, [5])
        with pytest.raises(ConfigurationError, match="tidings repartition orders 2"):
            await admin.repartition("orders", 4)
        await admin.repartition("orders", 2)
    assert await contents(sqlite_url) == events
    assert await Shop(sqlite_url).run() == {key: [3, 4] for key in KEYS}


async def test_a_publisher_that_finds_its_topic_deleted_by_a_repartition_is_told_of_that(sqlite_url, monkeypatch):
    async def interrupted(*arguments):
        raise RuntimeError

    await publish(sqlite_url, KEYS, [0])
    monkeypatch.setattr(repartition, "_bring_back", interrupted)
    async with Admin.open(sqlite_url) as admin, App("till", sqlite_url) as app:
        with pytest.raises(RuntimeError):
            await admin.repartition("orders", 2)
        with pytest.raises(PublishError, match="is being repartitioned"):  # So the next looks the topic up again.
            await app.publish(ORDERS, Order("k0", 1))
        engine = app.admin.connection.engine
        ensure, deleted = engine.ensure, []

        async def ensure_and_delete(specs):
            found = await ensure(specs)
            if any(spec.name == "orders" for spec in specs):
                await admin.connection.engine.delete_topic("orders")  # As the copy back begins by doing.
                deleted.append("orders")
            return found

        monkeypatch.setattr(engine, "ensure", ensure_and_delete)
        with pytest.raises(PublishError, match="cannot publish to 'orders': topic 'orders' is being repart") as refusal:
            await app.publish(ORDERS, Order("k0", 1))
    assert deleted and not refusal.value.maybe_stored


@pytest.mark.parametrize(
    ("old", "new", "app", "name"), [("shop.ship", "send", "shop", "send"), ("shop", "store", "store", "ship")]
)
async def test_a_rename_carries_progress_and_dead_letters(old, new, app, name, sqlite_url):
    await publish(sqlite_url, KEYS, [0])
    shop = Shop(sqlite_url, rejects={("k1", 0)})
    async with shop.app.running(), Admin.open(sqlite_url) as admin:
        await shop.backlog_is(0)
        with pytest.raises(ConfigurationError, match="has workers"):
            await admin.rename(old, new)
    await publish(sqlite_url, KEYS, [1])
    async with Admin.open(sqlite_url) as admin:
        assert await admin.rename(old, new) == {"shop.ship": f"{app}.{name}"}
        assert [(it.name, it.dead) for it in await admin.subscriptions()] == [(f"{app}.{name}", 1)]
        with pytest.raises(NotFound):
            await admin.rename("nobody", "somebody")
    assert await Shop(sqlite_url, name=app, subscription=name).run() == {key: [1] for key in KEYS}


async def test_a_seek_skips_what_waits_under_a_running_worker(empty_url):
    shop = Shop(empty_url, waits={("k0", 0)})
    await publish(empty_url, ["k0"], range(3))
    async with shop.app.running():
        admin = shop.app.admin

        async def is_held():
            return [(it.events, it.retry_at is not None) for it in await admin.held_keys(shop.name)] == [(3, True)]

        await until(is_held, interval=0.1)
        assert await admin.seek(shop.name, datetime(2020, 1, 1, tzinfo=UTC)) == 0
        assert await admin.seek(shop.name, dry_run=True) == 3
        assert await admin.seek(shop.name) == 3
        await publish(empty_url, KEYS, [3])
        await shop.backlog_is(0)
    assert shop.handled == {key: [3] for key in KEYS}
