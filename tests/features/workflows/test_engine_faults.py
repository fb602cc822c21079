"""Runs whose engine goes away, or goes back to a backup."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager

import pytest

from tests.conformance.backups import SQLiteBackup
from tests.features.workflows.shop import Notebook, Order, Paid, checkout, paid
from tidings import App, Command, Topic
from tidings._features.commands.workflow_links import history_of
from tidings._features.workflows.index import TERMS
from tidings._features.workflows.intake import Intake
from tidings._features.workflows.runner import Runner
from tidings._features.workflows.save_log import Save, SaveLog
from tidings._features.workflows.store import WorkflowStore
from tidings.engines import guarded
from tidings.engines.conformance.support.stage import write_lock
from tidings.engines.conformance.support.waiting import DEADLINE, until
from tidings.engines.database_reader import DatabaseReaders
from tidings.extend import Client, SavedProgress, partition_of


async def test_a_step_that_ends_while_the_engine_is_away_is_recorded_when_it_is_back(sqlite_url, caplog):
    app, did, may_end = App("shop", sqlite_url, engine_timeout=3, lease=DEADLINE), Notebook(), asyncio.Event()

    async def slow() -> int:
        did.append("slow")
        await may_end.wait()
        return 1

    @app.workflow(checkout)
    async def run(order, flow):
        return [await flow.step(slow), await flow.step(did.step("next", 2))]

    async with App("client", sqlite_url) as client, app.running():
        operation = client.operation(checkout, await client.send(checkout, Order("o1")))
        await until(lambda: did)
        with write_lock(sqlite_url):
            may_end.set()
            await until(lambda: "failed at storing the runs" in caplog.text)
            assert did == ["slow"]
        assert await operation.result(DEADLINE) == [1, 2]
    assert did == ["slow", "next"]


@pytest.fixture
def backup(tmp_path):
    return SQLiteBackup(tmp_path)


@pytest.fixture
def unnoticed(monkeypatch):
    """Keeps open the moment after a restore in which no reader has had a sign of it."""
    monkeypatch.setattr(DatabaseReaders, "suspect", lambda self: None)
    monkeypatch.setattr(guarded, "_CHECK_SPACING", (3600, 3600))


def two_payments(url, did):
    app = App("shop", url)

    @app.workflow(checkout, hears=[paid])
    async def run(order, flow):
        await flow.step(did.step("reserve"))
        return [(await flow.wait(paid)).amount, (await flow.wait(paid)).amount]

    return app


async def stored_term(app):
    store = WorkflowStore(Client.of(app.admin), "checkout")
    try:
        await store.catch_up()
        return max(int(name.removeprefix(TERMS)) for name in store.index.names(TERMS))
    finally:
        await store.close()


async def rests_at(app, url, steps):
    await has_steps(url, steps)
    await until(app._core.connections.current().is_idle)


async def has_steps(url, count):
    async def is_there():
        async with App("operator", url) as operator:  # A new one has read nothing that a restore took.
            runs = {it.id for it in await operator.admin.runs("checkout")}
            return "r1" in runs and len((await operator.admin.run("checkout", "r1")).steps) >= count

    await until(is_there)


@pytest.mark.parametrize("is_noticed", [True, False])
async def test_after_a_restore_a_running_worker_goes_on_from_what_was_kept_and_hears_in_order(
    backup, is_noticed, request
):
    if not is_noticed:
        request.getfixturevalue("unnoticed")
    app = two_payments(backup.url, did := Notebook())
    async with app.running():
        operation = app.operation(checkout, await app.send(checkout, Order("o1"), id="r1"))
        await rests_at(app, backup.url, 2)
        await asyncio.to_thread(backup.take)
        await app.publish(paid, Paid("o1", 1))
        await rests_at(app, backup.url, 3)
        await asyncio.to_thread(backup.restore)
        # The first takes the lost event's offset. Passing it by, and then another among the inputs, still leaves one.
        await app.publish_many(paid, [Paid("o1", 2), Paid("o1", 3), Paid("o1", 4)])
        assert await operation.result(DEADLINE) == [2, 3]
    assert did == ["reserve"]


async def test_what_was_decided_from_lost_history_never_counts_though_its_term_was_lost_too(backup, unnoticed):
    app, terms = two_payments(backup.url, Notebook()), []
    async with app.running():
        await app.send(checkout, Order("o1"), id="r1")
        await rests_at(app, backup.url, 2)
        await asyncio.to_thread(backup.take)
        await app.publish(paid, Paid("o1", 1))
        await rests_at(app, backup.url, 3)
        # The first restore has the worker take a term, which the second takes away. Repeats outgrow what was lost.
        for amount, repeats in [(2, 2), (3, 20)]:
            await asyncio.to_thread(backup.restore)
            await app.publish_many(paid, [Paid("o1", amount)] * repeats, id=lambda event: str(event.amount))
            await rests_at(app, backup.url, 3)
            terms.append(await stored_term(app))
    assert terms[0] < terms[1]  # Or new records could become the ancestors of one that does not count.
    async with app.running():
        await app.publish(paid, Paid("o1", 4))
        assert await app.operation(checkout, "r1").result(DEADLINE) == [3, 4]


async def test_a_step_whose_result_a_restore_took_runs_again_under_a_running_worker(backup):
    app, did, may_end = App("shop", backup.url), Notebook(), asyncio.Event()

    async def slow() -> None:
        did.append("slow")
        await may_end.wait()

    @app.workflow(checkout, hears=[paid])
    async def run(order, flow):
        await flow.step(slow)
        return (await flow.wait(paid)).amount

    async with app.running():
        await app.send(checkout, Order("o1"), id="r1")
        await until(lambda: did)
        await asyncio.to_thread(backup.take)
        may_end.set()
        await has_steps(backup.url, 2)
        await asyncio.to_thread(backup.restore)
        await until(lambda: len(did) == 2)
        await app.publish(paid, Paid("o1", 7))
        assert await app.operation(checkout, "r1").result(DEADLINE) == 7
    assert did == ["slow", "slow"]


@asynccontextmanager
async def held_back(monkeypatch, method):
    """The events that reach this method wait there, unsettled, until the block ends."""
    owner, name = method
    original, arrived, may_go = getattr(owner, name), asyncio.Event(), asyncio.Event()

    async def wait_first(*arguments):
        arrived.set()
        await may_go.wait()
        return await original(*arguments)

    monkeypatch.setattr(owner, name, wait_first)
    yield lambda: until(arrived.is_set)
    may_go.set()


@pytest.mark.parametrize("stage", [(WorkflowStore, "keep_appending"), (Runner, "_take")], ids=["intake", "runs"])
async def test_an_event_that_was_on_its_way_during_the_backup_is_heard_after_the_restore(backup, monkeypatch, stage):
    app = two_payments(backup.url, did := Notebook())
    async with app.running():
        operation = app.operation(checkout, await app.send(checkout, Order("o1"), id="r1"))
        await rests_at(app, backup.url, 2)
        async with held_back(monkeypatch, stage) as arrival:
            await app.publish(paid, Paid("o1", 1))
            await arrival()
            await asyncio.to_thread(backup.take)
        await rests_at(app, backup.url, 3)
        await asyncio.to_thread(backup.restore)
        await has_steps(backup.url, 3)
        await app.publish(paid, Paid("o1", 2))
        assert await operation.result(DEADLINE) == [1, 2]
    assert did == ["reserve"]


@pytest.mark.parametrize("stage", [(Intake, "_store_starts"), (Runner, "_take")], ids=["intake", "runs"])
async def test_a_run_that_had_yet_to_start_during_the_backup_starts_after_the_restore(backup, monkeypatch, stage):
    app = two_payments(backup.url, did := Notebook())
    async with app.running():
        await app.send(checkout, Order("o0"), id="r0")
        await until(lambda: did)
        await until(app._core.connections.current().is_idle)
        async with held_back(monkeypatch, stage) as arrival:
            await app.send(checkout, Order("o1"), id="r1")
            await arrival()
            await asyncio.to_thread(backup.take)
        await rests_at(app, backup.url, 2)
        await asyncio.to_thread(backup.restore)
        await app.publish_many(paid, [Paid("o1", 1), Paid("o1", 2)])
        assert await app.operation(checkout, "r1").result(DEADLINE) == [1, 2]


async def test_a_run_starts_again_when_only_the_history_has_lost_it(url, unique, monkeypatch):
    """As after a loss of power, which may spare the subscriptions' progress. Here the history loses everything."""
    monkeypatch.setattr(guarded, "_CHECK_SPACING", (3600, 3600))  # No check happens to come before the next read.
    app, did, command = App(unique("shop"), url), Notebook(), Command(unique("checkout"), Order, reply=int, key="id")
    payments = Topic(unique("paid"), Paid, key="order")

    @app.workflow(command, hears=[payments])
    async def run(order, flow):
        await flow.step(did.step(order.id))
        return (await flow.wait(payments)).amount

    async with app.running():
        operation, connection = app.operation(command, await app.send(command, Order("o1"))), app.admin.connection
        await until(lambda: did)
        await until(connection.is_idle)
        await connection.engine.delete_topic((history := history_of(command.name)).name)
        await connection.engine.ensure([history])
        await app.send(command, Order("o2"))  # Its records show the loss.
        await until(lambda: did.count("o1") > 1)
        await app.publish(payments, Paid("o1", 7))
        assert await operation.result(DEADLINE) == 7


@pytest.mark.parametrize("is_back_first", [True, False], ids=["given back before the loss", "given back after it"])
async def test_runs_start_again_though_another_worker_has_had_their_partition(sqlite_url, monkeypatch, is_back_first):
    monkeypatch.setattr(guarded, "_CHECK_SPACING", (3600, 3600))
    command, did = Command("checkout", Order, reply=int, key="id", partitions=2), Notebook()
    app, other = (App("shop", sqlite_url, rebalance_delay=0) for _ in range(2))
    ids = [f"o{number}" for number in range(6)]
    assert {partition_of(id.encode(), 2) for id in ids} == {0, 1}

    async def run(order, flow):
        await flow.step(did.step(order.id))
        return (await flow.wait(paid)).amount

    async def have_owners(count):
        groups = [await engine.inspect(it.name, it.topic) for it in await app.admin.subscriptions()]
        return all(len(it.owners) == 2 and len(set(it.owners.values())) == count for it in groups if len(it.owners) < 3)

    for each in (app, other):
        each.workflow(command, hears=[paid])(run)
    async with app.running(), AsyncExitStack() as visit:
        engine = app.admin.connection.engine
        operations = [app.operation(command, await app.send(command, Order(id))) for id in ids]
        await until(lambda: set(did) == set(ids))
        await until(app.admin.connection.is_idle)
        await visit.enter_async_context(other.running())
        await until(lambda: have_owners(2))
        if is_back_first:
            await visit.aclose()
            await until(lambda: have_owners(1))
        await engine.delete_topic((history := history_of(command.name)).name)
        await engine.ensure([history])
        for id in ids:  # Their records show the loss.
            await app.send(command, Order(f"new {id}"))
        await until(lambda: any(did.count(id) > 1 for id in ids))
        await visit.aclose()
        await until(lambda: all(did.count(id) > 1 for id in ids))
        await app.publish_many(paid, [Paid(id, 7) for id in ids])
        assert [await operation.result(DEADLINE) for operation in operations] == [7] * len(ids)


def test_a_worker_remembers_its_saves_through_a_long_outage_but_not_through_another_workers_long_turn():
    saves = SaveLog(None)
    saves.add(Save(SavedProgress(5, b""), 0), now=0)
    saves.end(now=1000)
    assert saves.leads_to(SavedProgress(5, b""), now=90_000)
    assert saves.leads_to(SavedProgress(6, b""), now=1060)
    assert not saves.leads_to(SavedProgress(6, b""), now=90_000)
