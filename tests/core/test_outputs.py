"""`to=`: what a handler returns is stored in order, under derived ids, and before its event is settled."""

import asyncio
import os
import signal
from collections import defaultdict
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass

import pytest

from tests.core.test_resources import KINDS, as_kind
from tidings import App, Command, ConfigurationError, EntityTopic, Limit, PublishError, Reject, Retry, Topic
from tidings._core.dead_letters.store import DEAD_LETTERS
from tidings._core.worker import assignments, output_queue
from tidings._tools.contracts.asyncapi import asyncapi_document
from tidings._tools.contracts.roles import writes
from tidings.engines.conformance.support.processes import WorkerProcess
from tidings.engines.conformance.support.waiting import until
from tidings.testing import Harness


@dataclass
class Step:
    key: str
    number: int


IN, OUT = Topic("in", Step, key="key", partitions=2), Topic("out", Step, key="key", partitions=2)
ONCE = Retry(attempts=1, outage=0)


@pytest.fixture
def app():
    return App("shop")


async def stored(app, topic):
    return [(event.attributes, topic.codec.decode(event.data)) async for event in app.admin.events(topic.name)]


@contextmanager
def refusing(app, topic, key=None):
    """The engine refuses appends to the topic, or those of one key. Gives a list of the refused records."""
    engine, refused = app.admin.connection.engine, []
    append = engine.append

    def is_refused(record):
        return record.topic == topic.name and key in (None, record.key)

    async def refuse(records):
        others = [record for record in records if not is_refused(record)]
        results = iter(await append(others) if others else ())
        refused.extend(filter(is_refused, records))
        return [PublishError("no room") if is_refused(record) else next(results) for record in records]

    engine.append = refuse
    try:
        yield refused
    finally:
        del engine.append


@KINDS
async def test_a_handler_returns_one_event_several_or_none(app, kind):
    answers = [None, Step("a", 1), [Step("a", 2), None, Step("a", 2)], [], (Step("a", 3),)]
    app.subscribe(IN, name="work", to=OUT)(as_kind(kind, lambda step: answers[step.number]))
    async with Harness(app) as harness:
        ids = [await harness.publish(IN, Step("a", number), correlation_id="chain") for number in range(5)]
        outputs = await stored(app, OUT)
    assert [step.number for _, step in outputs] == [1, 2, 2, 3]
    assert [it["causationid"] for it, _ in outputs] == [ids[1], ids[2], ids[2], ids[4]]
    assert {it["correlationid"] for it, _ in outputs} == {"chain"}
    assert len({it["id"] for it, _ in outputs}) == 4


async def test_on_a_topic_of_lists_a_list_is_one_event(app):
    lists = Topic("lists", list[int])
    app.subscribe(IN, name="work", to=lists)(lambda step: [1, 2])
    async with Harness(app) as harness:
        await harness.publish(IN, Step("a", 0))
        assert await harness.published(lists) == [[1, 2]]


async def test_an_output_that_does_not_fit_fails_the_attempt_and_none_of_its_list_is_stored(app):
    app.subscribe(IN, name="work", to=OUT, retry=ONCE)(lambda step: [step, "text"])
    async with Harness(app) as harness:
        await harness.publish(IN, Step("a", 0))
        [letter] = await harness.dead_letters()
        assert letter.error.startswith("InvalidEvent: cannot publish this event to 'out'")
        assert await harness.published(OUT) == []


async def test_a_call_that_fails_after_its_handler_has_returned_stores_nothing(app):
    @app.around
    @contextmanager
    def hook(subscription, message):
        yield
        assert message.attempt > 1

    app.subscribe(IN, name="work", to=OUT)(lambda step, message: Step("a", message.attempt))
    async with Harness(app) as harness:
        await harness.publish(IN, Step("a", 0))
        await harness.advance(2)
        assert await harness.published(OUT) == [Step("a", 2)]


async def test_a_repeat_has_the_same_ids_however_its_batches_are_cut_and_a_reapplied_one_has_others(app):
    sizes = []

    @app.subscribe_batch(IN, name="work", to=OUT, size=4)
    async def work(steps):
        sizes.append(len(steps))
        return [{1: [], 2: [Step("all", 0)] * 2, 3: None}.get(step.number, Step("all", 0)) for step in steps]

    async def ids():
        await harness.settle()
        return [attributes["id"] for attributes, _ in await stored(app, OUT)]

    async with Harness(app) as harness:
        for number in range(6):
            await harness.publish(IN, Step("a", number))
        first = await ids()
        await app.admin.replay("shop.work")
        assert await ids() == first * 2
        await app.admin.replay("shop.work", reapply=True)
        assert len(set(await ids())) == 10
    assert max(sizes) > 1


async def test_a_state_that_comes_again_after_another_has_an_id_of_its_own(app):
    states, answers = EntityTopic("states", Step, key="key"), [[Step("a", 1)], [Step("a", 2), Step("a", 1)]]
    app.subscribe(IN, name="work", to=states)(lambda step: answers.pop(0))
    async with Harness(app) as harness:
        await harness.publish(IN, Step("a", 0))
        [(first, _)] = await stored(app, states)
        await app.admin.replay("shop.work")
        await harness.settle()
        last, state = (await stored(app, states))[-1]
    assert state == Step("a", 1)
    assert last["id"] != first["id"]


@KINDS
async def test_schedules_responders_and_leaders_have_outputs_too(app, kind):
    quote = Command("quote", int, reply=Step)
    app.every(10, name="tick", to=OUT)(as_kind(kind, lambda due, message: [Step("tick", message.attempt)]))
    app.respond(quote, to=OUT)(as_kind(kind, lambda number: Step("reply", number)))

    @app.leader(name="lead", to=OUT)
    async def lead(term, own: App):
        return Step("lead", own is app and 1)

    async with Harness(app) as harness:
        await until(lambda: harness.published(OUT))
        assert await app.request(quote, 7) == Step("reply", 7)
        await harness.advance(10)
        assert {(it.key, it.number) for it in await harness.published(OUT)} == {("lead", 1), ("reply", 7), ("tick", 1)}


async def test_a_leader_that_runs_again_within_its_term_repeats_its_ids(app):
    asked = asyncio.Event()

    @app.leader(name="lead", to=OUT)
    async def lead(term):
        await asked.wait()
        return [Step("lead", 0)] * 2

    async with Harness(app) as harness:
        with refusing(app, OUT) as refused:
            asked.set()
            await until(lambda: refused)
        await until(lambda: _advanced_until_stored(harness))
        ids = [attributes["id"] for attributes, _ in await stored(app, OUT)]
    assert ids == [record.attributes["id"] for record in refused[:2]]
    assert len(set(ids)) == 2


async def _advanced_until_stored(harness):
    await harness.advance(5)
    return await harness.published(OUT)


async def test_a_topic_that_cannot_be_looked_up_spends_no_attempt(app, monkeypatch):
    app.subscribe(IN, name="work", to=OUT, retry=Retry(attempts=1))(lambda step: step)

    async def refuse(topic):
        raise PublishError("the engine is away")

    async with Harness(app) as harness:
        await harness.publish(IN, Step("a", 0), delay=1)
        declare = app.admin.connection._declare
        with monkeypatch.context() as patch:
            patch.setattr(app.admin.connection, "_declare", lambda it: refuse(it) if it is OUT else declare(it))
            await harness.advance(120)
            assert await harness.dead_letters() == []
        await harness.advance(120)
        assert await harness.published(OUT) == [Step("a", 0)]


def test_the_topic_is_in_asyncapi_and_in_the_schema_check(app):
    app.subscribe(IN, name="work", to=OUT)(lambda step: step)
    assert asyncapi_document(app)["operations"]["publish.out"]["action"] == "send"
    assert list(writes(app)) == ["out"]
    with pytest.raises(ConfigurationError, match=r"'shop\.other': `to` takes a Topic"):
        app.subscribe(IN, name="other", to="out")(lambda step: step)


def topics(unique):
    return (Topic(unique(name), Step, key="key", partitions=2) for name in ("in", "out"))


async def test_a_key_goes_on_while_its_outputs_wait_and_nothing_is_settled_until_they_are_stored(url, unique):
    (source, target), handled = topics(unique), []

    def service():
        app = App(unique("shop"), url, rebalance_delay=0, grace=0)
        app.subscribe(source, name="work", to=target)(as_kind("async", lambda step: handled.append(step) or step))
        return app

    async def backlog():
        return (await app.admin.subscription(f"{app.name}.work")).backlog

    steps = [Step("a", number) for number in range(20)]
    async with service() as app:
        await app.publish_many(source, steps)
        with refusing(app, target) as refused:
            async with app.running():
                await until(lambda: handled == steps and len(refused) > 1)
        assert await backlog() == 20
        async with AsyncExitStack() as stack:
            with refusing(app, target) as refused:
                await stack.enter_async_context(app.running())
                await until(lambda: refused)
            await until(lambda: _is_zero(backlog))
        assert [step for _, step in await stored(app, target)] == steps


@pytest.mark.parametrize("way", ["publish", "publish_many", "sync"])
async def test_a_handlers_own_publish_stays_behind_the_outputs_of_earlier_calls(url, unique, way):
    app = App(unique("shop"), url=url)
    source, target = (Topic(unique(name), Step, key="key", partitions=1) for name in ("in", "out"))

    async def work(step: Step):
        if step.number % 2 == 0:
            return step
        await (app.publish(target, step) if way == "publish" else app.publish_many(target, [step]))
        return None

    def work_on_a_thread(step: Step):
        if step.number % 2 == 0:
            return step
        app.sync.publish(target, step)
        return None

    async def all_stored():
        return len({step.number for _, step in await stored(app, target)}) == 20

    app.subscribe(source, name="work", to=target)(work_on_a_thread if way == "sync" else work)
    async with app.running():
        with refusing(app, target) as refused:
            await app.publish(source, Step("a", 0))
            await until(lambda: refused)
        await app.publish_many(source, [Step("a", number) for number in range(1, 20)])
        await until(all_stored)
        assert list(dict.fromkeys(step.number for _, step in await stored(app, target))) == list(range(20))
    app.sync.close()


async def test_a_stop_while_outputs_are_refused_is_no_crash(url, unique, monkeypatch):
    monkeypatch.setattr(assignments, "_LAST_SAVE", 1.0)
    (source, target), app = topics(unique), App(unique("shop"), url, rebalance_delay=0, grace=0)
    app.subscribe(source, name="work", to=target)(as_kind("async", lambda step: step))

    async def is_done():
        return (await app.admin.subscription(f"{app.name}.work")).backlog == 0

    async with app:
        await app.publish(source, Step("a", 0))
        with refusing(app, target) as refused:
            for _ in range(5):  # As many crashes would make it a dead letter.
                refused.clear()
                async with app.running():
                    await until(lambda: refused)
        async with app.running():
            await until(is_done)
        assert [step for _, step in await stored(app, target)] == [Step("a", 0)]


async def test_an_output_that_is_always_refused_holds_back_only_its_key_and_makes_a_dead_letter(url, unique, impatient):
    await check_refusal(url, unique, lambda app, source, **options: app.subscribe(source, **options)(_echo))


@pytest.mark.parametrize("kind", ["plain", "batch", "limit", "at_most_once"])
async def test_a_refused_output_is_traced_to_its_event_in_each_kind_of_subscription(
    sqlite_url, unique, impatient, kind
):
    def declare(app, source, **options):
        if kind == "batch":
            app.subscribe_batch(source, size=10, **options)(_echo)
        elif kind == "at_most_once":
            app.subscribe(source, at_most_once=True, name="work", to=options["to"])(_echo)
        else:
            app.subscribe(source, limit=Limit(concurrency=1) if kind == "limit" else None, **options)(lambda it: it)

    await check_refusal(sqlite_url, unique, declare)


@pytest.fixture
def impatient(monkeypatch):
    """With no time of care for all calls, so that the refused event is known by its offset alone."""
    monkeypatch.setattr(output_queue, "_MOST_REFUSALS", 2)
    monkeypatch.setattr(output_queue, "_CAREFUL_FOR", 0)


async def _echo(event):
    return event


async def check_refusal(url, unique, declare):
    (source, target), app = topics(unique), App(unique("shop"), url, rebalance_delay=0)
    declare(app, source, name="work", to=target, retry=Retry(attempts=2, first=0.01, outage=0))
    good = [Step(f"k{number % 5}", number) for number in range(40)]

    async def is_done():
        status = await app.admin.subscription(f"{app.name}.work")
        return (status.backlog, status.dead) == (0, 1)

    async with app:
        await app.publish_many(source, [*good[:20], Step("bad", 0), *good[20:]])
        with refusing(app, target, b"bad"):
            async with app.running():
                await until(is_done)
        [letter] = [it async for it in app.admin.dead_letters(f"{app.name}.work")]
        assert (letter.key, "no room" in letter.error) == ("bad", True)
        firsts = {attributes["id"]: step for attributes, step in await stored(app, target)}.values()
    assert sorted(firsts, key=lambda step: step.key) == sorted(good, key=lambda step: step.key)


async def test_a_stop_while_a_partition_goes_back_loses_no_output(sqlite_url, unique, impatient, caplog):
    source, target = Topic("in", Step, key="key", partitions=1), OUT
    app, slow = App("shop", sqlite_url, rebalance_delay=0, grace=0), asyncio.Event()

    @app.subscribe(source, name="work", to=target)
    async def work(step):
        if step.key == "slow":
            await slow.wait()
        return step

    async def backlog():
        return (await app.admin.subscription("shop.work")).backlog

    async with app:
        await app.publish_many(source, [Step("slow", 0), Step("bad", 1)])
        with refusing(app, target, b"bad"):
            async with app.running():
                await until(lambda: "keeps refusing" in caplog.text)
        assert await backlog() == 2
        slow.set()
        async with app.running():
            await until(lambda: _is_zero(backlog))
        assert {step.key for _, step in await stored(app, target)} == {"slow", "bad"}


async def _is_zero(count):
    return await count() == 0


async def test_handlers_wait_while_too_much_output_does(app):
    blobs, handled = Topic("blobs", bytes), []
    app.subscribe(IN, name="work", to=blobs)(
        as_kind("async", lambda step: handled.append(step) or [b"x" * 30_000] * 30)
    )
    async with Harness(app) as harness:
        with refusing(app, blobs) as refused:
            await app.publish_many(IN, [Step("a", number) for number in range(20)])
            await until(lambda: len(refused) > 200)
            assert len(handled) <= 8
        assert len(await harness.published(blobs)) == 600


async def test_a_large_output_keeps_its_place_and_one_that_is_refused_fails_only_its_own_event(app):
    blobs, sizes = Topic("blobs", bytes, key=lambda blob: "all"), [1, 2, 100_000, 3]
    app.subscribe(IN, name="work", to=blobs, retry=ONCE)(as_kind("async", lambda step: b"x" * step.number))
    async with Harness(app) as harness:
        with refusing(app, blobs):
            await harness.publish(IN, Step("a", 100_000))
        assert ["no room" in letter.error for letter in await harness.dead_letters()] == [True]
        await app.publish_many(IN, [Step("a", size) for size in sizes])
        await harness.settle()
        assert [len(blob) for _, blob in await stored(app, blobs)] == sizes


async def test_an_output_with_no_key_for_a_topic_that_is_compacted_fails_its_attempt(sqlite_url):
    app = App("shop", sqlite_url)
    app.subscribe(IN, name="work", to=Topic("states", Step), retry=ONCE)(lambda step: step)

    async def errors():
        return [letter.error async for letter in app.admin.dead_letters("shop.work")]

    async with app:
        await app.publish(EntityTopic("states", Step, key="key"), Step("a", 0))
        await app.publish(IN, Step("a", 1))
        async with app.running():
            assert "needs a key" in (await until(errors))[0]


async def test_a_redriven_letter_stays_until_its_output_is_stored(app):
    @app.subscribe(IN, name="work", to=OUT)
    async def work(step, message):
        if not message.redriven:
            raise Reject("not yet")
        return step

    async with Harness(app) as harness:
        await harness.publish(IN, Step("a", 0))
        before = await app.admin.connection.engine.locate(DEAD_LETTERS.name, "end")
        with refusing(app, OUT) as refused:
            await app.admin.redrive("shop.work")
            asked = await app.admin.connection.engine.locate(DEAD_LETTERS.name, "end")
            await until(lambda: len(refused) > 2)
            assert await app.admin.connection.engine.locate(DEAD_LETTERS.name, "end") == asked != before
        assert await harness.published(OUT) == [Step("a", 0)]


def relay(url, name, source, target, marker):
    app = App(name, url, rebalance_delay=0, lease=3)

    @app.subscribe(Topic(source, Step, key="key", partitions=2), name="work", to=Topic(target, Step, key="key"))
    async def work(step):
        if step.number % 50 == 0:
            await asyncio.sleep(0.02)
        if step.number == 1234 and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return [step, Step(step.key, -step.number)]

    return app


async def test_a_crash_loses_no_output_and_repeats_keep_their_ids_and_order(url, unique, tmp_path):
    (source, target), app = topics(unique), App(unique("test"), url)
    steps = [Step(f"k{number % 3}", number) for number in range(1, 1500)]
    arguments = url, unique("shop"), source.name, target.name, tmp_path / "crashed"

    async def backlog():
        return (await app.admin.subscription(f"{unique('shop')}.work")).backlog

    async with app:
        await app.publish_many(source, steps)
        with WorkerProcess(tmp_path / "first", relay, *arguments) as worker:
            assert await worker.ended() == -signal.SIGKILL
        with WorkerProcess(tmp_path / "second", relay, *arguments) as worker:
            await worker.started()
            await until(lambda: _is_zero(backlog))
        outputs = {attributes["id"]: step for attributes, step in await stored(app, target)}
    by_key = defaultdict(list)
    for step in outputs.values():
        by_key[step.key].append(step.number)
    assert by_key == {
        key: [sign * step.number for step in steps if step.key == key for sign in (1, -1)] for key in ("k0", "k1", "k2")
    }
