"""An app or a subscription gets a new name, and keeps its database."""

import asyncio

import pytest

from tests.features.database.backups import back_up
from tests.features.database.banks import Moved, bank, record
from tests.features.database.reading import caught_up, on_sqlite, with_sync
from tests.features.database.shops import Customer, Orm, models_for
from tidings import App, ConfigurationError, EntityTopic, Reject, Topic
from tidings._core.log.readers import scan
from tidings.engines.conformance.support.waiting import until

moved = Topic("moved", Moved, key="account", partitions=2)


@pytest.fixture
async def deploy(library, database, sqlite_url):
    """Each call gives another release: an app, with a subscription that records its events unless `name` is None."""
    banks = []

    def deploy(app, name="charge", *, handler=record, app_options={}, **options):  # noqa: B006
        banks.append(each := bank(library, App(app, sqlite_url, rebalance_delay=0, **app_options), database))
        if name:
            each.subscribe(moved, handler, name=name, **options)
        return each

    yield deploy
    await asyncio.gather(*(each.close() for each in banks))


async def run(bank, *cents):
    async with bank.app.running(), App("shop", bank.app.url) as shop:
        for each in cents:
            await shop.publish(moved, Moved("a", each), id=str(each))
        await caught_up(bank)
    return [cents for _, cents in await bank.entries()]


async def refusal(bank):
    with pytest.raises(ConfigurationError) as raised:
        await run(bank)
    return str(raised.value)


async def names(bank):
    async with bank.app:
        return [each.name for each in await bank.app.admin.subscriptions()]


def add(total, event):
    return total + event.cents


async def test_a_renamed_app_is_refused_until_it_says_what_it_was_called(deploy):
    assert await run(deploy("billing"), 1, 2) == [1, 2]
    for _ in range(2):
        assert "give the App renamed_from='billing'" in await refusal(deploy("payments"))
    renamed = {"renamed_from": "billing"}
    assert await run(deploy("payments", app_options=renamed), 2, 3) == [1, 2, 3]
    assert await run(deploy("payments", app_options=renamed), 1, 4) == [1, 2, 3, 4]
    assert await run(latest := deploy("payments"), 1, 5) == [1, 2, 3, 4, 5]
    assert await names(latest) == ["payments.charge"]


@with_sync
@on_sqlite
@pytest.mark.parametrize(("app", "old"), [("billing", "charge"), ("payments", "billing.charge")])
@pytest.mark.parametrize("noted", [True, False], ids=["noted", "from-an-earlier-release"])
async def test_a_renamed_subscription_is_refused_until_it_says_so(deploy, app, old, noted):
    first = deploy("billing")
    assert await run(first, 1) == [1]
    if not noted:
        await first.rows("DELETE FROM tidings_views WHERE generation = ''")
    assert f"give the subscription renamed_from={old!r}" in await refusal(deploy(app, "bill"))
    assert "renamed_from" in await refusal(deploy(app, "bill", renamed_from="mistyped"))
    assert await run(deploy(app, "bill", renamed_from=old), 1, 2) == [1, 2]


@with_sync
@on_sqlite
async def test_deleting_the_old_subscription_does_not_hide_a_rename(deploy):
    first = deploy("billing")
    assert await run(first, 1) == [1]
    async with first.app:
        await first.app.admin.delete_subscription("billing.charge")
    assert "renamed_from" in await refusal(deploy("billing", "bill"))
    assert await run(deploy("billing", "bill", renamed_from="charge"), 2) == [1, 2]


@with_sync
@on_sqlite
async def test_one_that_says_it_is_new_gets_the_history_and_ends_the_questions(deploy):
    assert await run(deploy("billing"), 1) == [1]
    assert await run(deploy("billing", "bill", new=True)) == [1, 1]
    both = deploy("billing", "bill")
    both.subscribe(moved, record, name="beside")
    assert await run(both) == [1, 1, 1]
    assert await run(deploy("payments", "bill", app_options={"new": True})) == [1, 1, 1, 1]


@with_sync
@on_sqlite
async def test_apps_that_share_a_database_need_not_say_so(deploy):
    billing, shipping = deploy("billing"), deploy("shipping", None)
    assert await run(billing, 1) == [1]
    shipping.subscriber(moved, {"name": "ship"})(lambda event, session: record(event, shipping.tx(session)))
    assert await run(shipping) == [1, 1]
    async with billing.app.running(), shipping.app.running():
        assert await run(deploy("audit")) == [1, 1, 1]


@with_sync
@on_sqlite
async def test_the_old_name_is_refused_afterwards_unless_it_is_taken_back_or_new(deploy):
    await run(deploy("billing"), 1)
    await run(deploy("billing", "bill", renamed_from="charge"), 2)
    assert "renamed_from=" in await refusal(deploy("billing"))
    assert await run(deploy("billing", renamed_from="bill"), 1, 3) == [1, 2, 3]
    both = deploy("billing", "third", renamed_from="charge")
    assert await run(both) == [1, 2, 3]
    both.subscribe(moved, record, name="charge", new=True)
    assert await run(both, 4) == [1, 1, 2, 2, 3, 3, 4, 4]
    assert await run(both, 4) == [1, 1, 2, 2, 3, 3, 4, 4]


@with_sync
@on_sqlite
async def test_what_a_renamed_subscription_publishes_again_is_applied_once(deploy, sqlite_url):
    async def replay_as(name, **options):
        app = App("till", sqlite_url, rebalance_delay=0)
        app.subscribe(sales, name=name, to=moved, **options)(lambda cents: Moved("a", cents))

        async def is_done():
            return (await app.admin.subscription(f"till.{name}")).backlog == 0

        async with app.running():
            await app.publish(sales, 7, id="sale")
            await app.admin.replay(f"till.{name}")
            await until(is_done)

    sales = Topic("sales", int)
    await replay_as("sell")
    await replay_as("book", renamed_from="sell")
    assert await run(deploy("billing")) == [7]


@with_sync
@on_sqlite
async def test_dead_letters_and_held_keys_go_with_the_name_and_survive_a_restore(deploy):
    def strict(event, tx, message):
        if event.cents == 2:
            raise Reject("not yet")
        record(event, tx)

    async def is_held():
        return (await old.app.admin.subscription("billing.charge")).held

    old = deploy("billing", handler=strict, on_dead="hold")
    async with old.app.running():
        await old.app.publish_many(moved, [Moved("a", cents) for cents in (1, 2, 3)])
        await until(is_held)
    restore = await back_up(old.url)
    new = deploy("payments", on_dead="hold", app_options={"renamed_from": "billing"})
    async with new.app.running():
        assert (await new.app.admin.subscription("payments.charge")).held == 1
        assert await new.app.admin.redrive("payments.charge") == 1
        await caught_up(new)
    assert await run(new) == [1, 2, 3]
    await restore()
    assert await run(deploy("payments", on_dead="hold"), 4) == [1, 2, 3, 4]


@with_sync
@on_sqlite
async def test_in_a_rolling_deployment_the_new_name_starts_when_the_old_has_stopped(deploy):
    old, renamed = deploy("billing"), {"renamed_from": "billing"}
    news = [deploy("payments", app_options=renamed) for _ in range(2)]
    stopping = asyncio.Event()

    async def run_old():
        async with old.app.running():
            await stopping.wait()

    await run(old, 1)
    task = asyncio.create_task(run_old())
    async with old.app:
        await old.app.publish(moved, Moved("a", 2))
    await until(lambda: _has(old, 2))
    async with news[0].app.running(), news[1].app.running():
        await news[0].app.publish(moved, Moved("a", 3))
        await until(lambda: _has(old, 3))
        assert await names(old) == ["billing.charge"]
        stopping.set()
        await task
        await news[0].app.publish(moved, Moved("a", 4))
        await until(lambda: _has(old, 4))
    assert await run(news[0]) == [1, 2, 3, 4]


async def _has(bank, entries):
    return await bank.count("entries") == entries


@with_sync
async def test_a_view_keeps_its_state_under_its_new_name(deploy):
    old = deploy("reports", None)
    old.db.view(moved, name="sum", initial=0, fold=add)
    await run(old, 1, 2)
    async with old.app:
        await old.app.admin.set_retention(moved.name, 0.001)
        await old.app.admin.set_retention(moved.name, None)
    new = deploy("reports", None)
    view = new.db.view(moved, name="total", renamed_from="sum", initial=0, fold=add)
    assert await view.get("a") == 3  # Before any worker has run.
    await run(new, 2, 4)
    reader = deploy("reports", None).db.view(moved, name="total", initial=0, fold=add)
    assert (await view.get("a"), await reader.get("a"), await reader.get("a", fresh=True)) == (7, 7, 7)


@with_sync
@on_sqlite
async def test_a_renamed_mirror_is_refused_until_it_says_so(deploy):
    customers, old = EntityTopic("customers", Customer, key="id", partitions=2), deploy("shop", None)
    people = Orm(old, models_for(old).Person)
    old.db.mirror(customers, people.model, name="people")
    async with old.app.running():
        await old.app.publish(customers, Customer(1, "one"))
        await caught_up(old)
    (unasked := deploy("store", None)).db.mirror(customers, people.model, name="folk")
    assert "renamed_from='shop.people'" in await refusal(unasked)
    (new := deploy("store", None)).db.mirror(customers, people.model, name="folk", renamed_from="shop.people")
    await run(new)
    assert await names(new) == ["store.folk"]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"renamed_from": "charge"}, "must be the old name"),
        ({"renamed_from": "bill", "new": True}, "either renamed or new"),
        ({"renamed_from": 7}, "cannot name"),
        ({"new": "yes"}, "True or False"),
    ],
)
def test_a_bad_origin_is_refused_at_declaration(options, reason):
    with pytest.raises(ConfigurationError, match=reason):
        App("billing").subscribe(moved, name="charge", **options)(print)
    with pytest.raises(ConfigurationError, match=reason):
        App("charge", **options)


@on_sqlite
@with_sync
async def test_a_deleted_subscription_leaves_no_note_of_a_letter_though_that_died_again(deploy):
    deaths = []

    def reject(event, tx, message):
        deaths.append(event.cents)
        raise Reject("no")

    await run(billing := deploy("billing", handler=reject), 1, 2)
    async with billing.app.running():
        await billing.app.admin.discard("billing.charge", ["1"])
        await billing.app.admin.redrive("billing.charge")
        await until(lambda: deaths.count(2) > 1)
        await caught_up(billing)
    async with App("operator", billing.app.url) as operator:
        await operator.admin.delete_subscription("billing.charge")
        engine = operator.admin.connection.engine
        starts = dict(enumerate(await engine.locate("tidings.dead", "start")))
        latest = {it.key: it.value async for batch in scan(engine, "tidings.dead", starts) for it in batch.records}
    assert set(latest.values()) == {None}
