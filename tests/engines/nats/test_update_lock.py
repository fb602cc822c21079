"""Updates of one stream from several processes."""

import asyncio

import pytest

from tests.engines.nats.records import append, outgoing
from tidings._base.model.log import TopicSpec
from tidings.engines.nats import update_lock


@pytest.fixture(autouse=True)
def a_stall_is_not_taken_for_a_death(monkeypatch):
    monkeypatch.setattr(update_lock, "_ABANDONED_AFTER", 60)


async def test_a_topic_that_many_give_more_partitions_at_once_stores_each_event_once(server, connect, unique):
    engines = [await connect(server.url) for _ in range(4)]
    # Without the lock, the server's race is lost in about one round of four.
    for spec in await engines[0].ensure([TopicSpec(unique(f"raced-{n}"), 12) for n in range(25)]):
        await asyncio.gather(*(engine.repartition(spec.name, 20) for engine in engines))
        await append(engines[0], [outgoing(spec.name, partition=15)])
        assert await engines[0].locate(spec.name, "end") == [2] * 20


async def test_a_new_retention_and_new_partitions_do_not_undo_each_other(server, connect, engine, topic):
    other = await connect(server.url)
    await asyncio.gather(engine.repartition(topic, 20), other.set_retention(topic, 3600))
    assert await engine.ensure([TopicSpec(topic, 3)]) == [TopicSpec(topic, 20, retention=3600)]


async def test_the_lock_of_a_process_that_died_is_taken_over_and_then_removed(engine, topic, monkeypatch):
    monkeypatch.setattr(update_lock, "_ABANDONED_AFTER", 0.2)
    store = await engine.open_store()
    try:
        abandoned = update_lock.update_lock(store, topic)
        await abandoned.__aenter__()
        await engine.repartition(topic, 20)
        assert len(await engine.locate(topic, "end")) == 20
        assert await store.entries("updates") == {}
        await abandoned.__aexit__(None, None, None)
    finally:
        await store.close()
