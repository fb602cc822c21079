"""Declarations that differ from their topic, and who chooses a new topic's partitions."""

import asyncio
import logging
from contextlib import AsyncExitStack, aclosing

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import Session

from tidings import App, EngineError, EntityTopic, PublishError, Topic
from tidings._base.model.log import OutgoingRecord, TopicSpec
from tidings.engines.conformance.support.stage import STEADY, Step, steps
from tidings.engines.conformance.support.waiting import until
from tidings.sqlalchemy import Database
from tidings.testing import Harness


@pytest.fixture
def name(unique):
    return unique("orders")


@pytest.fixture
def warnings(caplog):
    """Gives the lines that were logged about topics, or as errors."""
    return lambda: [
        line.getMessage()
        for line in caplog.records
        if line.name.startswith("tidings.") and (line.levelno > logging.WARNING or "is declared" in line.getMessage())
    ]


def topic(name, **options):
    return Topic(name, Step, **{"key": "key", **options})


def consumer(url, name, seen, declared=None, **options):
    app = App(name, url, **STEADY)

    @app.subscribe(declared or topic(name), name="steps", **options)
    async def handle(step):
        seen.append(step)

    return app


async def partitions_of(app, name):
    return (await app.admin.topic(name)).partitions


async def arrive_once_in_order(app, seen, events):
    await until(lambda: len(seen) >= len(events))

    async def settled():
        return not (await app.admin.subscription(f"{app.name}.steps")).backlog

    await until(settled, interval=0.1)
    assert sorted(seen, key=lambda step: step.key) == sorted(events, key=lambda step: step.key)


async def at_work(app, name, partitions=12):
    async def owned():
        return len((await app.admin.connection.engine.inspect(f"{name}.steps", name)).owners) == partitions

    await until(owned, interval=0.1)


def outcome(url, stated):
    return max(stated, 12) if url.startswith("kafka") else stated  # Kafka cannot take partitions away.


@pytest.mark.parametrize("stated", [20, 3])
async def test_a_consumer_that_states_no_partitions_leaves_them_to_the_first_publisher(url, name, stated, warnings):
    seen, events = [], steps(60, 3)
    async with (
        consumer(url, name, seen, start="now").running() as first,
        consumer(url, name, seen, start="now").running(),
        App("shop", url) as shop,
    ):
        await at_work(first, name)
        assert await partitions_of(shop, name) == 12
        await shop.publish_many(topic(name, partitions=stated), events)
        assert await partitions_of(shop, name) == outcome(url, stated)
        await arrive_once_in_order(first, seen, events)
        await at_work(first, name, outcome(url, stated))
        assert not (await shop.admin.subscription(f"{name}.steps")).overtaken
    assert len(warnings()) == (outcome(url, stated) != stated)


async def test_an_outbox_gives_the_topic_its_producers_partitions(url, name, tmp_path, warnings):
    seen, events = [], steps(40, 2)
    engine = sa.create_engine(f"sqlite:///{tmp_path}/shop.db")
    db = Database(shop := App("shop", url), engine)
    async with consumer(url, name, seen).running() as app, shop.running():
        with Session(engine) as session, session.begin():
            for event in events:
                db.publish(session, topic(name, partitions=20), event)
        await arrive_once_in_order(app, seen, events)
        assert await partitions_of(app, name) == 20
    engine.dispose()
    assert warnings() == []


async def test_a_database_subscription_and_a_view_leave_the_partitions_to_the_publisher(url, name, tmp_path):
    seen, events = [], steps(40, 2)
    engine = sa.create_engine(f"sqlite:///{tmp_path}/billing.db")
    db = Database(app := App(name, url, **STEADY), engine)
    db.subscribe(topic(name), name="steps")(lambda step, session: seen.append(step))
    total = db.view(topic(name), name="total", initial=0, fold=lambda total, step: total + 1)
    async with app.running(), App("shop", url) as shop:
        await at_work(app, name)
        await shop.publish_many(topic(name, partitions=20), events)
        await arrive_once_in_order(app, seen, events)
        assert (await total.get("k7"), await partitions_of(app, name)) == (2, 20)
    engine.dispose()


async def test_publishers_that_race_agree_on_the_partitions_and_keep_each_keys_order(url, name):
    seen, counts = [], [{}, {"partitions": 20}, {"partitions": 5}, {"partitions": 16}]
    async with consumer(url, name, seen).running() as app, AsyncExitStack() as stack:
        shops = [(await stack.enter_async_context(App("shop", url)), topic(name, **each)) for each in counts]
        await asyncio.gather(*(shop.publish_many(it, steps(30, 1)) for shop, it in shops))
        events = steps(30, 1) * len(shops)
        for n, (shop, declared) in enumerate(shops, 1):
            await shop.publish_many(declared, batch := steps(30, 1, first=n))
            events += batch
        await arrive_once_in_order(app, seen, events)
        assert len({(event.key, event.partition) async for event in app.admin.events(name)}) == 30


async def test_a_publisher_that_stops_half_way_leaves_its_choice_to_the_next(url, name, monkeypatch):
    seen = []

    async def fail(*_):
        raise EngineError("it is away")

    async with consumer(url, name, seen).running() as app:
        async with App("shop", url) as shop:
            monkeypatch.setattr(shop.admin.connection.engine, "repartition", fail)
            with pytest.raises(PublishError, match="was not stored"):
                await shop.publish(topic(name, partitions=20), Step("lost"))
        await app.publish_many(topic(name), steps(40, 1))
        assert await partitions_of(app, name) == 20
        await arrive_once_in_order(app, seen, steps(40, 1))


async def test_a_table_and_a_tail_that_came_first_follow_the_new_partitions(url, name):
    app, tailed = App(name, url), []
    table = app.table(EntityTopic(name, Step, key="key"))

    async def tail():
        async with aclosing(app.admin.events(name, follow=True)) as events:
            async for event in events:
                tailed.append(event.key)
                if len(tailed) == 40:
                    return

    async with app.running(), App("shop", url) as shop:
        tailing = asyncio.create_task(tail())
        await table.catch_up()
        await shop.publish_many(EntityTopic(name, Step, key="key", partitions=20), steps(40, 1))
        await table.catch_up()
        assert (len(table), await partitions_of(shop, name)) == (40, 20)
        await until(tailing.done)
    assert len(set(tailed)) == 40


@pytest.mark.parametrize("first", ["a consumer that states them", "a publisher", "an operator", "another client"])
async def test_partitions_stay_once_somebody_has_chosen_or_used_them(url, name, first, warnings):
    declared = topic(name, partitions=12) if first == "a consumer that states them" else None
    async with App("shop", url) as shop, consumer(url, name, [], declared) as app:
        engine = app.admin.connection.engine
        if first == "an operator":
            await engine.ensure([TopicSpec(name, 12)])
        async with app.running():
            if first == "a publisher":
                await app.publish(topic(name), Step("a"))
            if first == "another client":
                envelope = app.admin.connection.internal_record(TopicSpec(name, 12), None, None).attributes
                await engine.append([OutgoingRecord(name, b"a", b'{"key": "a"}', envelope, 7)])
            for _ in range(2):
                await shop.publish(topic(name, partitions=20), Step("b"))
            await engine.repartition(name, 20)
            assert await partitions_of(shop, name) == 12
    [warning] = warnings()
    assert f"{name!r} is declared with 20 partitions, but exists with 12" in warning and "partitions=12" in warning


async def test_a_topic_that_is_deleted_and_made_again_gets_new_partitions(url, name):
    for stated in (14, 16):
        async with consumer(url, name, seen := []) as app:
            async with app.running():
                await app.publish(topic(name, partitions=stated), Step("a"))
                await arrive_once_in_order(app, seen, [Step("a")])
            assert await partitions_of(app, name) == stated
            await app.admin.delete_subscription(f"{name}.steps")
            await app.admin.delete_topic(name)


@pytest.mark.parametrize("role", ["publisher", "consumer"])
async def test_each_difference_is_a_warning_with_both_sides_and_the_remedy(url, name, role, warnings):
    async def use(declared):
        async with consumer(url, name, [], declared).running() if role == "consumer" else App("shop", url) as app:
            if role == "publisher":
                await app.publish(declared, Step("a"))

    async with App("shop", url) as shop:
        await shop.publish(topic(name, subject="{key}", partitions=2, retention=7200), Step("a"))
    await use(topic(name, subject="{key}", partitions=2, retention=7200))
    if role == "consumer":
        await use(Topic(name, Step))
    assert warnings() == []
    await use(EntityTopic(name, Step, key="n", subject="{n}", partitions=12, retention=3600))
    expected = [
        ("for 1h", "for 2h", f"tidings retention {name} 1h"),
        ("with 12 partitions", "with 2 ", "Declare partitions=2"),
        ("as an EntityTopic", "is not compacted", "Declare it as a Topic"),
        ("the key 'n'", "the key 'key'", "the same key"),
        ("the subject '{n}'", "the subject '{key}'", "the same subject"),
    ]
    for warning, parts in zip(warnings(), expected, strict=True):
        assert all(part in warning for part in (name, *parts)), warning


@pytest.mark.parametrize("stated", [20, 3])
async def test_the_harness_gives_a_topic_its_publishers_partitions(stated):
    seen = []
    async with Harness(consumer(None, "orders", seen), shop := App("shop")) as harness:
        assert await harness.published(topic("orders")) == []
        await shop.publish_many(topic("orders", partitions=stated), steps(40, 1))
        await harness.settle()
        assert (len(seen), await partitions_of(shop, "orders")) == (40, stated)
