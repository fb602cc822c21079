"""Which events get the same id when a handler publishes them without one."""

import asyncio
import random
from collections import Counter
from dataclasses import dataclass

import pydantic
import pytest
from sqlalchemy import create_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from tidings import App, Command, EntityTopic, Reject, Topic
from tidings.avro import AvroCodec
from tidings.fleet import Fleet
from tidings.sqlalchemy import Database
from tidings.testing import Harness

orders = Topic("orders", dict, key="id")
notes = Topic("notes", dict)
states = EntityTopic("states", dict, key="id")


async def stored(harness, topic):
    await harness.settle()
    return [event async for event in harness.admin.events(topic.name)]


async def ids_by_attempt(publish, attempts=2):
    """What `publish(app, attempt)` returns on each attempt of one event."""
    app, results = App("shop"), []

    @app.subscribe(orders, name="checkout")
    async def checkout(order, message):
        results.append(await publish(app, message.attempt))
        assert message.attempt == attempts

    async with Harness(app) as harness:
        await harness.publish(orders, {"id": 1})
        await harness.advance(600)
    assert len(results) == attempts
    return results


async def test_each_way_to_publish_repeats_its_ids_and_equal_events_keep_apart():
    charge = Command("charge", dict)

    async def publish(app, attempt):
        return [
            await app.publish(notes, {}),
            await app.publish(notes, {}, delay=attempt),
            *await app.publish_many(notes, [{}, {}]),
            *await app.publish_many(notes, iter([{}, {}])),
            await asyncio.to_thread(app.sync.publish, notes, {}),
            await app.publish(notes, {}, attributes={"traceparent": f"00-{attempt:032}-{attempt:016}-01"}),
            await app.delete(states, 1),
            await app.delete(states, 1),
            await app.send(charge, {}),
        ]

    first, second = await ids_by_attempt(publish)
    assert first == second and len(set(first)) == len(first)


@dataclass
class Tagged:
    tags: set[int]
    groups: dict[str, list[frozenset[int]]]
    steps: list[int]


class TaggedModel(pydantic.BaseModel):
    tags: set[int] | None
    groups: dict[str, list[frozenset[int]]]
    steps: list[int] | set[int]


NUMBERS = {"type": "array", "items": "long"}
GROUPS = {"type": "map", "values": {"type": "array", "items": NUMBERS}}
FIELDS = [{"name": "tags", "type": NUMBERS}, {"name": "groups", "type": GROUPS}, {"name": "steps", "type": NUMBERS}]
AVRO = AvroCodec(Tagged, {"type": "record", "name": "Tagged", "fields": FIELDS})


def tagged(kind, tags, steps=(1, 2)):
    """0 and 8 want the same slot of a small set, so they keep the order in which they were added."""
    return kind(tags=set(tags), groups={"a": [frozenset(tags)]}, steps=list(steps))


@pytest.mark.parametrize(("kind", "codec"), [(Tagged, None), (TaggedModel, None), (Tagged, AVRO)])
async def test_the_order_of_a_set_is_no_part_of_an_id_and_that_of_a_list_is(kind, codec):
    topic = Topic("tagged", kind, codec=codec)
    events = [tagged(kind, [0, 8]), tagged(kind, [8, 0]), tagged(kind, [0, 16]), tagged(kind, [0, 8], [2, 1])]
    assert topic.codec.encode(events[0]) != topic.codec.encode(events[1])

    async def publish(app, attempt):
        return await app.publish(topic, events[attempt - 1]), *await app.publish_many(topic, [events[attempt - 1]])

    first, second, *others = await ids_by_attempt(publish, len(events))
    assert first == second and len({first, *others}) == 3


async def test_the_order_of_a_set_is_no_part_of_an_outputs_id():
    app, topic, tags = App("shop"), Topic("tagged", Tagged), iter([[0, 8], [8, 0]])
    app.subscribe(orders, name="tag", to=topic)(lambda order: tagged(Tagged, next(tags)))
    async with Harness(app) as harness:
        for _ in range(2):
            await app.publish(orders, {"id": 1}, id="twice")
        first, second = await stored(harness, topic)
    assert first.id == second.id and first.data != second.data


async def test_different_contents_never_share_an_id():
    by_key, by_subject = Topic("notes", dict, key=lambda _: "k"), Topic("notes", dict, subject=lambda _: "s")
    ways = [
        (notes, {}, None),
        (notes, {"n": 1}, None),
        (notes, {}, {"region": "eu"}),
        (notes, {}, {"region": "us"}),
        (notes, {}, {"correlationid": "other"}),
        (by_key, {}, None),
        (by_subject, {}, None),
        (Topic("others", dict), {}, None),
    ]

    async def publish(app, attempt):
        topic, event, attributes = ways[attempt - 1]
        return await app.publish(topic, event, attributes=attributes)

    assert len(set(await ids_by_attempt(publish, attempts=len(ways)))) == len(ways)


async def test_an_id_does_not_depend_on_the_other_events_of_the_call_or_on_the_length_of_its_list():
    async def publish(app, attempt):
        events = [{"n": n} for n in range(10_001)] if attempt == 1 else [{"n": 1}, {"n": 0}]
        return (await app.publish_many(notes, events))[:2]

    first, second = await ids_by_attempt(publish)
    assert first == second[::-1]


async def test_a_state_that_follows_another_is_no_repeat_of_one_that_came_first():
    async def publish(app, attempt):
        return [await app.publish(states, {"id": 1, "state": state}) for state in ("A", "BA", "BA")[attempt - 1]]

    [a], second, third = await ids_by_attempt(publish, attempts=3)
    assert a not in second and second == third


async def test_each_cause_and_each_subscription_has_its_own_ids_and_a_duplicate_or_a_redrive_has_none():
    app, broken = App("shop"), {"two"}
    for name in ("one", "two"):

        @app.subscribe(orders, name=name)
        async def publish(order, name=name):
            await app.publish(notes, {})
            if name in broken:
                raise Reject("not yet")

    async with Harness(app) as harness:
        for id in ("a", "b"):
            await harness.publish(orders, {"id": 1}, id=id)
        broken.clear()
        await harness.admin.redrive("shop.two")
        await harness.publish(orders, {"id": 1}, id="a")
        assert sorted(Counter(event.id for event in await stored(harness, notes)).values()) == [1, 2, 2, 3]


async def test_schedules_and_responders_repeat_their_ids_and_leaders_do_not():
    app, charge, ids = App("shop"), Command("charge", dict), {"schedule": [], "responder": [], "leader": []}

    async def publish_and_fail_once(kind):
        ids[kind].append(await app.publish(notes, {}))
        assert len(ids[kind]) > 1

    app.every(100, name="tick")(lambda due: publish_and_fail_once("schedule"))
    app.respond(charge)(lambda request: publish_and_fail_once("responder"))

    @app.leader(name="lead")
    async def lead(term):
        await publish_and_fail_once("leader")

    async with Harness(app) as harness:
        await app.send(charge, {})
        await harness.advance(210)
    assert ids["schedule"][0] == ids["schedule"][1] != ids["schedule"][2]
    assert ids["responder"][0] == ids["responder"][1]
    assert ids["leader"][0] != ids["leader"][1]


async def test_a_task_that_outlives_its_call_publishes_under_random_ids():
    go = asyncio.Event()

    async def later(app):
        await go.wait()
        return await app.publish(notes, {})

    async def publish(app, attempt):
        if attempt == 3:
            go.set()
            return await asyncio.gather(*tasks)
        tasks.append(asyncio.create_task(later(app)))
        return None

    tasks = []
    *_, (first, second) = await ids_by_attempt(publish, attempts=3)
    assert first != second


async def test_a_forward_gives_new_ids_only_when_it_is_reapplied():
    app = App("shop")
    app.forward(orders, notes, name="copy")
    async with Harness(app) as harness:
        await harness.publish(orders, {"id": 1})
        for reapply in (False, True):
            await harness.admin.replay("shop.copy", reapply=reapply)
            await harness.settle()
        assert sorted(Counter(event.id for event in await stored(harness, notes)).values()) == [1, 2]


async def test_the_outbox_repeats_ids_but_each_commit_of_an_exported_row_is_news(tmp_path):
    class Base(DeclarativeBase): ...

    class Row(Base):
        __tablename__ = "rows"
        id: Mapped[int] = mapped_column(primary_key=True)
        state: Mapped[str]

    engine, app = create_engine(f"sqlite:///{tmp_path}/shop.db"), App("shop")
    Base.metadata.create_all(engine)
    db = Database(app, engine)
    db.export(Row, states, lambda row: {"id": row.id, "state": row.state})

    @app.subscribe(orders, name="checkout")
    def checkout(order, message):
        with Session(engine) as session, session.begin():
            session.merge(Row(id=1, state="ABA"[message.attempt - 1]))
            db.publish(session, notes, {})
        assert message.attempt == 3

    async with Harness(app) as harness:
        await harness.publish(orders, {"id": 1})
        await harness.advance(60)
        assert list(Counter(event.id for event in await stored(harness, notes)).values()) == [3]
        assert len({event.id for event in await stored(harness, states)}) == 3
    engine.dispose()


async def ids_after_random_failures(seed, concurrency, kinds, names_the_cause):
    """How many ids each kind of note has, when 90 of 120 orders publish one from batches that fail at random."""
    app, chance, failures = App("shop"), random.Random(seed), []

    @app.subscribe_batch(orders, name="notes", size=16, concurrency=concurrency)
    async def note(events, messages):
        stop = chance.randrange(2 * len(events)) if len(failures) < 25 else None
        for number, (event, message) in enumerate(zip(events, messages, strict=True)):
            if event["n"] % 4:
                cause = {"causationid": message.id, "correlationid": message.correlation_id}
                await app.publish(notes, {"kind": event["n"] % kinds}, attributes=cause if names_the_cause else None)
            if number == stop and message.attempt < 3:
                failures.append(len(events))
                raise RuntimeError("a later step failed")

    async with Harness(app) as harness:
        await app.publish_many(orders, [{"id": n % 20, "n": n} for n in range(120)])
        await harness.advance(600)
        events = await stored(harness, notes)
    assert max(failures) > 1 and len(events) > 90
    return list(Counter({event.id: event.data for event in events}.values()).values())


@pytest.mark.parametrize(("kinds", "names_the_cause"), [(3, True), (120, True), (120, False)])
@pytest.mark.parametrize("seed", range(3))
async def test_batches_that_fail_at_random_leave_one_id_for_each_event_that_they_meant(seed, kinds, names_the_cause):
    counts = await ids_after_random_failures(seed, 4, kinds, names_the_cause)
    assert counts == ([30] * 3 if kinds == 3 else [1] * 90)


@pytest.mark.parametrize("concurrency", [1, 4])
@pytest.mark.parametrize("seed", range(3))
async def test_equal_events_of_unnamed_causes_never_share_an_id(seed, concurrency):
    """Nothing tells which of them a retry repeats, so one may get a second id. Too few ids would be a loss."""
    counts = await ids_after_random_failures(seed, concurrency, 3, names_the_cause=False)
    assert len(counts) == 3 and min(counts) >= 30


async def test_a_fleets_operation_is_the_same_for_the_same_agent():
    fleet, restart = Fleet(App("plane"), "hosts"), Command("restart", dict)

    async def publish(app, attempt):
        return [fleet.prepare(agent, restart, {}).id for agent in ("ab", "ba")[attempt - 1]]

    first, second = await ids_by_attempt(publish)
    assert first == second[::-1] != second
