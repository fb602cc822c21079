"""The ids of what a subscription publishes, before and after it is renamed."""

from contextlib import suppress

import pytest

from tests.conformance.backups import SQLiteBackup
from tests.moving.shop import ORDERS, contents, move, publish
from tidings import Admin, App, EngineError, Topic
from tidings.engines.conformance.support.waiting import until

NOTES = Topic("notes", str, partitions=1)


def publishing(app, **options):
    @app.subscribe(ORDERS, **options)
    async def note(order):
        await app.publish(NOTES, "seen")


def returning(app, **options):
    app.subscribe(ORDERS, to=NOTES, **options)(lambda order: "seen")


def forwarding(app, **options):
    app.forward(ORDERS, NOTES, lambda order: "seen", **options)


def release(url, name, declare=publishing, app="shop", **options):
    declare(app := App(app, url, rebalance_delay=0), name=name, **options)
    return app


async def is_done(app, subscription):
    return (await app.admin.subscription(subscription)).backlog == 0


async def id_from(url, name, declare=publishing, app="shop", **options):
    """The id under which the subscription publishes for the one order, which it handles now, or again."""

    async def latest():
        _, attributes = (await contents(url, NOTES.name))[None][-1]
        return attributes["id"] != "replaying" and attributes["id"]

    async with (running := release(url, name, declare, app, **options)).running():
        await until(lambda: is_done(running, f"{app}.{name}"))
        await running.publish(NOTES, "replaying", id="replaying")
        await running.admin.replay(f"{app}.{name}")
        await until(latest)
    return await latest()


@pytest.mark.parametrize("declare", [publishing, returning, forwarding])
async def test_ids_outlast_renames_and_the_argument_that_declared_them(empty_url, declare):
    await publish(empty_url, ["k"], [0])
    first = await id_from(empty_url, "ship", declare)
    assert await id_from(empty_url, "send", declare, renamed_from="ship") == first
    async with Admin.open(empty_url) as admin:
        await admin.rename("shop", "store")
    assert await id_from(empty_url, "send", declare, "store") == first


@pytest.mark.parametrize("declare", [publishing, forwarding])
async def test_subscriptions_that_take_freed_names_get_ids_of_their_own(sqlite_url, declare):
    async def rename(old, new):
        async with Admin.open(sqlite_url) as admin:
            await admin.rename(f"shop.{old}", new)

    await publish(sqlite_url, ["k"], [0])
    first = await id_from(sqlite_url, "ship", declare)
    await rename("ship", "send")
    await rename("send", "post")
    second = await id_from(sqlite_url, "ship", declare, new=True)
    assert await id_from(sqlite_url, "ship", declare) == second
    await rename("ship", "pack")
    others = [await id_from(sqlite_url, name, declare, new=True) for name in ("ship", "send")]
    assert len({first, second, *others}) == 4
    assert [await id_from(sqlite_url, name, declare) for name in ("post", "pack")] == [first, second]


async def test_a_name_that_is_taken_back_has_its_ids(sqlite_url):
    await publish(sqlite_url, ["k"], [0])
    first = await id_from(sqlite_url, "ship")
    await id_from(sqlite_url, "send", renamed_from="ship")
    assert await id_from(sqlite_url, "ship", renamed_from="send") == first


async def test_a_renamed_subscriptions_ids_outlast_a_backup_and_a_move(sqlite_url, other_url, tmp_path, no_waits):
    await publish(sqlite_url, ["k"], [0])
    first = await id_from(sqlite_url, "ship")
    async with Admin.open(sqlite_url) as admin:
        await admin.rename("shop.ship", "send")
        await admin.backup(tmp_path / "backup.db")
    async with Admin.open(other_url, create=True) as admin:
        await admin.restore(tmp_path / "backup.db")
    await move(other_url, last_url := f"sqlite:///{tmp_path / 'last.db'}")
    assert await id_from(last_url, "send") == first


async def test_a_running_worker_keeps_its_ids_through_a_restore_to_before_the_rename(tmp_path):
    async def is_registered():
        with suppress(EngineError):
            async with Admin.open(backup.url) as admin:
                return "shop.send" in [it.name for it in await admin.subscriptions()]

    backup = SQLiteBackup(tmp_path)
    await publish(backup.url, ["k"], [0])
    first = await id_from(backup.url, "ship")
    backup.take()
    assert await id_from(backup.url, "send", renamed_from="ship") == first
    async with (app := release(backup.url, "send")).running():
        await publish(backup.url, ["lost"], [0])
        await until(lambda: is_done(app, "shop.send"))
        backup.restore()
        await until(is_registered)
    assert await id_from(backup.url, "send") == first
