import asyncio
import threading
from contextlib import AsyncExitStack
from datetime import UTC, date, datetime, timedelta
from itertools import pairwise

import pytest

from tidings import App, ConfigurationError, Message, Reject, Retry
from tidings._base.model.outgoing_records import event_record
from tidings._features.schedules.extension import ScheduleExtension
from tidings._features.schedules.schedule import Tick
from tidings._features.schedules.status import list_schedules
from tidings.engines.conformance.support.waiting import until
from tidings.testing import Harness

NEW_YEAR = datetime(2026, 1, 1, tzinfo=UTC)


def second(due):
    return (due - NEW_YEAR).total_seconds()


def ticking(interval=10, app_name="app", **options):
    """Its runs wait while `app.go` is clear."""
    app = App(app_name)
    app.ran, app.go = [], asyncio.Event()
    app.go.set()

    @app.every(interval, name="job", **options)
    async def job(due):
        app.ran.append(second(due))
        await app.go.wait()

    return app


async def land(app, seconds):
    """A tick, as from a leader that was frozen."""
    schedule = app._core.extensions(ScheduleExtension)[0].schedule
    await app.publish(schedule.topic, Tick("app.job", NEW_YEAR + timedelta(seconds=seconds)))


@pytest.mark.slow
async def test_a_year_of_daily_ticks_in_helsinki_los_angeles_and_nuuk_rises_strictly_with_one_a_day():
    # Each is a time that its zone skips or repeats.
    expressions = {"Europe/Helsinki": "30 3 * * *", "America/Los_Angeles": "30 1 * * *", "America/Nuuk": "30 23 * * *"}
    app, ran = App("app"), {zone: [] for zone in expressions}
    for number, (zone, expression) in enumerate(expressions.items()):
        app.cron(expression, tz=zone, name=f"job{number}")(ran[zone].append)
    async with Harness(app, now=NEW_YEAR) as harness:
        await harness.advance(timedelta(days=365))
    for times in ran.values():
        assert len(times) == 365
        assert all(timedelta(hours=22) < later - earlier <= timedelta(hours=25) for earlier, later in pairwise(times))
    assert [due.date() for due in ran["Europe/Helsinki"]] == [date(2026, 1, 1) + timedelta(n) for n in range(365)]


async def test_a_new_schedule_starts_from_now_and_never_runs_early(site):
    site.skip(3605)
    async with site.running(app := ticking(missed="all")) as harness:
        await harness.advance(4.999)
        assert app.ran == []
        await harness.advance(20.002)
    assert app.ran == [3610, 3620, 3630]


async def test_timers_that_ring_early_and_restarts_give_one_tick_for_each_due_time(site, monkeypatch):
    call_at = site.clock.call_at
    monkeypatch.setattr(
        site.clock, "call_at", lambda when, ring: call_at(when - 0.5 * (when - site.clock.now() > 0.5), ring)
    )
    app = ticking()
    for _ in range(12):
        async with site.running(app) as harness:
            await harness.advance(5)
    assert app.ran == [10, 20, 30, 40, 50, 60]


@pytest.mark.parametrize(("missed", "made_up"), [("latest", [2500]), ("all", range(20, 2501, 10)), ("none", [])])
async def test_after_downtime_the_missed_ticks_run_as_asked(site, missed, made_up):
    app = ticking() if missed == "latest" else ticking(missed=missed)
    async with site.running(app) as harness:
        await harness.advance(15)
    site.skip(2490)
    async with site.running(app) as harness:
        await harness.advance(5)
    assert app.ran == [10, *made_up, 2510]


@pytest.mark.parametrize(("missed", "made_up"), [("latest", [40]), ("all", [20, 30, 40]), ("none", [])])
async def test_a_schedule_goes_on_from_its_last_run_after_its_app_is_renamed(site, missed, made_up):
    async with site.running(ticking(missed=missed)) as harness:
        await harness.advance(15)
    site.skip(30)
    renamed, ran = App("renamed", renamed_from="app"), []
    renamed.every(10, name="job", missed=missed)(lambda due: ran.append(second(due)))
    async with site.running(renamed) as harness:
        await harness.advance(5)
    assert ran == [*made_up, 50]


@pytest.mark.parametrize(
    ("names", "interval", "ran"),
    [(["new"], 10, [20, 30, 40, 50]), (["mistyped", "new"], 10, [20, 30, 40, 50]), (["new"], 25, [25, 50])],
)
async def test_a_schedule_goes_on_from_its_last_run_after_an_operator_renames_its_app(site, names, interval, ran):
    async with site.running(ticking(missed="all")) as harness:
        await harness.advance(15)
        with pytest.raises(ConfigurationError, match=r"'app\.job' has workers"):
            await harness.admin.rename("app", "new")
    async with site.adopt(App("operator")) as operator:
        for old, new in pairwise(["app", *names]):
            assert await operator.admin.rename(old, new) == {"app.job": f"{new}.job"}
    site.skip(30)
    async with site.running(renamed := ticking(interval, "new", missed="all")) as harness:
        await harness.advance(5)
    assert renamed.ran == ran


async def test_a_schedule_that_is_renamed_twice_goes_on_from_its_latest_name(site):
    ran = []
    for name, following in pairwise(["first", "second", "third", "fourth"]):
        async with site.running(app := ticking(10, name, missed="all")) as harness:
            await harness.advance(15)
        ran += app.ran
        async with site.adopt(App("operator")) as operator:
            await operator.admin.rename(name, following)
            await operator.admin.delete_subscription(f"{name}.job")
        site.skip(10)
    assert ran == [10, 20, 30, 40, 50, 60]


async def test_a_renamed_apps_schedule_waits_for_the_old_workers_and_runs_each_tick_once(url, unique, caplog):
    old, ran = App(unique("old"), url), {"old": [], "new": []}
    new = App(unique("new"), url, renamed_from=old.name)
    for name, app in (("old", old), ("new", new)):
        app.every(1, name="job", missed="all")(ran[name].append)
    async with AsyncExitStack() as stack:
        async with old.running():
            await until(lambda: ran["old"])
            await stack.enter_async_context(new.running())
            await until(lambda: "waits for the workers" in caplog.text)
            assert ran["new"] == []
        await until(lambda: len(ran["new"]) >= 2)
    assert {later - earlier for earlier, later in pairwise(ran["old"] + ran["new"])} == {timedelta(seconds=1)}


async def test_a_schedule_runs_where_its_apps_old_name_never_did(url, unique):
    app, ran = App(unique("new"), url, renamed_from=unique("old")), []
    app.every(1, name="job")(ran.append)
    async with app.running():
        await until(lambda: ran)
    assert ran[0].microsecond == 0


async def test_a_first_tick_that_fell_in_downtime_is_made_up_for(site):
    async with site.running(app := ticking()):
        pass
    site.skip(15)
    async with site.running(app):
        assert app.ran == [10]


@pytest.mark.parametrize(("missed", "made_up"), [("latest", [50]), ("all", [20, 30, 40, 50]), ("none", [])])
async def test_a_slow_run_is_not_overlapped_and_builds_a_queue_only_on_request(site, missed, made_up):
    async with site.running(app := ticking(missed=missed)) as harness:
        app.go.clear()
        for count in range(1, 6):
            site.skip(10)
            await until(lambda count=count: app.ran and has_ticks(harness, count))
        assert app.ran == [10]
        site.skip(1)
        app.go.set()
        await harness.advance(9)
    assert app.ran == [10, *made_up, 60]


async def has_ticks(harness, count):
    return len([tick async for tick in harness.admin.events("tidings.ticks.app")]) == count


@pytest.mark.parametrize("missed", ["latest", "all"])
async def test_a_tick_that_lands_again_or_late_does_not_run_even_after_a_restart(site, missed):
    async with site.running(app := ticking(missed=missed)) as harness:
        await harness.advance(20)
        await land(app, 20)
        await harness.settle()
    async with site.running(app) as harness:
        await land(app, 10)
        await land(app, 20)
        await harness.advance(10)
    assert app.ran == [10, 20, 30]


@pytest.mark.parametrize(
    ("before", "after", "stopped", "made_up"),
    [("all", "all", 150, [210, 240]), ("latest", "all", 150, []), ("all", "latest", 150, []), ("all", "all", 205, [])],
)
async def test_a_changed_timetable_applies_from_its_deployment_or_the_first_tick_owed(
    site, before, after, stopped, made_up
):
    async with site.running(old := ticking(100, missed=before)) as harness:
        await harness.advance(stopped)
    site.skip(250 - stopped)
    async with site.running(new := ticking(30, missed=after)) as harness:
        await harness.advance(60)
        [status] = await list_schedules(harness.admin)
    assert (old.ran, new.ran) == (list(range(100, stopped, 100)), [*made_up, 270, 300])
    assert (status.when, second(status.last), status.state, second(status.next)) == ("every 30s", 300, "succeeded", 330)


async def test_a_failing_tick_is_retried_becomes_one_dead_letter_and_can_be_redriven_after_later_ones():
    app, calls = App("app"), []

    @app.every(60, name="job", retry=Retry(attempts=3))
    async def job(due: datetime, message: Message):
        calls.append((second(due), message.attempt))
        if second(due) == 60 and not message.redriven:
            raise RuntimeError("not yet")

    async with Harness(app, now=NEW_YEAR) as harness:
        for wait, state in [(60, "retrying"), (30, "failed")]:
            await harness.advance(wait)
            assert [status.state for status in await list_schedules(harness.admin)] == [state]
        await land(app, 60)
        await harness.advance(30)
        [letter] = await harness.dead_letters("app.job")
        assert "not yet" in letter.error and b"2026-01-01T00:01:00Z" in letter.data
        await harness.admin.redrive("app.job")
        assert await harness.dead_letters() == []
    assert calls == [(60, 1), (60, 2), (60, 3), (120, 1), (60, 1)]


async def test_a_replay_runs_no_tick_again_not_even_the_latest_that_failed():
    app, ran = App("app"), []

    @app.every(10, name="job")
    async def job(due):
        ran.append(second(due))
        if second(due) == 20:
            raise Reject("no")

    async with Harness(app, now=NEW_YEAR) as harness:
        await harness.advance(20)
        await harness.admin.replay("app.job")
        assert len(await harness.dead_letters()) == 1
        assert ran == [10, 20]
        await harness.admin.redrive("app.job")
        await harness.settle()
    assert ran == [10, 20, 20]


async def test_a_plain_function_runs_on_a_thread_and_can_reject():
    app, threads = App("app"), []

    @app.every(10, name="job")
    def job(due):
        threads.append(threading.current_thread())
        raise Reject("no")

    async with Harness(app, now=NEW_YEAR) as harness:
        await harness.advance(20)
        assert len(await harness.dead_letters()) == 2
    assert len(threads) == 2 and threading.current_thread() not in threads


async def test_a_tick_in_a_newer_format_is_a_dead_letter_that_says_why():
    async with Harness(app := ticking(), now=NEW_YEAR) as harness:
        topic, connection = app._core.extensions(ScheduleExtension)[0].schedule.topic, app._core.connections.current()
        draft = event_record(topic, Tick("app.job", NEW_YEAR), "newer", 0)
        draft.value = b'{"when": 1, "format": 2}'
        await connection.publish(topic, draft)
        [letter] = await harness.dead_letters()
    assert "tick has format 2, and this release reads up to 1: upgrade Tidings" in letter.error


async def test_ticks_and_runs_do_not_pile_up():
    async with Harness(ticking(86_400), now=NEW_YEAR) as harness:
        await harness.advance(timedelta(days=30))
        await harness.admin.connection.engine.tidy()
        sizes = {topic.name: topic.events for topic in await harness.admin.topics(internal=True)}
    assert (sizes["tidings.ticks.app"], sizes["tidings.schedules"]) == (8, 2)


async def test_a_schedule_whose_subscription_is_deleted_is_no_longer_listed(site):
    async with site.running(ticking()):
        pass
    async with site.adopt(App("operator")) as operator:
        assert [status.last for status in await list_schedules(operator.admin)] == [None]
        await operator.admin.delete_subscription("app.job")
        assert await list_schedules(operator.admin) == []


@pytest.mark.parametrize(
    ("options", "function", "why"),
    [
        ({}, print, "needs a name"),
        ({"name": "job"}, lambda due: None, "two schedules"),
        ({"name": "a", "missed": "some"}, lambda due: None, "missed must be"),
        ({"name": "a", "concurrency": 2}, lambda due: None, "no option concurrency"),
        ({"name": "a"}, lambda: None, r"must take \(due\)"),
    ],
)
def test_a_schedule_that_cannot_work_is_refused_where_it_is_declared(options, function, why):
    with pytest.raises(ConfigurationError, match=why):
        ticking().every(5, **options)(function)


@pytest.mark.parametrize("has_run", [False, True])
async def test_every_tick_of_a_pause_that_outlasts_their_retention_runs_in_order(has_run):
    day = 86_400
    async with Harness(app := ticking(day, missed="all"), now=NEW_YEAR) as harness:
        await harness.advance(day * has_run)
        await harness.admin.pause("app.job")
        await harness.advance(day * (20 - has_run))
        await harness.admin.connection.engine.tidy()
        assert await harness.admin.count("tidings.ticks.app") < 10
        await harness.restart()
        await harness.admin.resume("app.job")
        await harness.advance(2 * day)
    assert app.ran == [day * n for n in range(1, 23)]
