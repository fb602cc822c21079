"""ScheduleExtension: a schedule's life cycle, and the elected ticker that publishes its ticks."""

import asyncio
import logging
import math
from contextlib import suppress

from tidings._features.schedules.schedule import Schedule, ticks_of
from tidings._features.schedules.store import INSTANT, SCHEDULES, ScheduleDefinition, ScheduleStore
from tidings._features.schedules.tick_handler import TickHandler
from tidings.extend import (
    ELECTIONS,
    Alarm,
    Backoff,
    Client,
    Component,
    Description,
    Extension,
    NotFound,
    StartOrder,
    Term,
    Throttle,
    Worker,
    earlier_names,
    wait_for_event,
)

log = logging.getLogger("tidings.schedules")

_RENAME_POLL = 0.5


class ScheduleExtension(Extension):
    """The extension that runs a schedule: its subscription, and its candidate for publishing the ticks."""

    start_order = StartOrder.AFTER_HANDLERS

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.identity = "schedule", schedule.name

    def describe(self) -> Description:
        return Description(stays_up_for=["a schedule"], injects=[self.schedule.injectable])

    async def start(self, worker: Worker) -> None:
        schedule, client = self.schedule, worker.client
        since = client.clock.steady.now()
        await client.ensure(SCHEDULES, ELECTIONS, schedule.topic.spec)
        await worker.subscribe([TickHandler(schedule, worker, since).subscription])
        worker.elect(f"_schedule.{schedule.name}", worker.add(_Ticker(schedule, client, since)).lead)


class _Ticker(Component):
    """The publisher of a schedule's ticks while its worker leads. That worker started at the steady `since`."""

    def __init__(self, schedule: Schedule, client: Client, since: float) -> None:
        self._schedule = schedule
        self._client = client
        self._since = since
        self._since_by_wall = client.clock.steady.to_wall(since)
        self._next = -math.inf
        self._outage = Backoff(f"publishing the ticks of {schedule.name!r}")

    async def is_idle(self) -> bool:
        return self._next > self._client.clock.now()

    async def lead(self, term: Term) -> None:
        try:
            self._next = self._schedule.timetable.after(await self._outage.outlast(lambda: self._take_over(term)))
            while True:
                await self._wait()
                await self._outage.outlast(self._tick)
        finally:
            self._next = -math.inf

    async def _wait(self) -> None:
        clock, rung = self._client.clock, asyncio.Event()
        latest = clock.steady.now() + self._schedule.timetable.longest_wait
        alarm = Alarm(clock, rung.set)
        try:
            while clock.now() < self._next and (left := latest - clock.steady.now()) > 0:
                alarm.set(min(self._next, clock.now() + left))
                await wait_for_event(rung)
        finally:
            alarm.set(None)

    async def _take_over(self, term: Term) -> float:
        """Define the schedule, and return the time after which ticks are due. Any that wait are published again."""
        schedule, store = self._schedule, self._client.share(ScheduleStore)
        stored = await store.read()
        known, last = stored.definitions.get(schedule.name), stored.runs.get(schedule.name)
        started = min(self._since_by_wall, self._client.clock.steady.to_wall(self._since))
        if known is None:
            since = await self._inherit(started)
        elif known.timetable == schedule.timetable:
            since = known.since
        else:
            since = self._going_on_from(known, max(known.since, last.due if last else 0), started)
        await store.define(schedule.name, definition := ScheduleDefinition(schedule.timetable, schedule.missed, since))
        term.spawn(lambda: store.keep_defined(schedule.name, definition))
        return max(since, last.due if last else 0, started if schedule.missed == "none" else 0)

    def _going_on_from(self, old: ScheduleDefinition, left_off: float, started: float) -> float:
        """The time after which ticks are due, when the `old` definition has run nothing after `left_off`."""
        if old.timetable == self._schedule.timetable:
            return left_off
        if old.missed == self._schedule.missed == "all":  # The new timetable covers the time whose ticks are owed.
            return min(started, old.timetable.after(left_off) - INSTANT)
        return started

    async def _inherit(self, started: float) -> float:
        """The time after which ticks are due under a name that is new, and may be that of a renamed app."""
        schedule, client = self._schedule, self._client
        with suppress(NotFound):  # With no catalogue there is no old name either.
            await client.catalogue.refresh()
        names = earlier_names(client.catalogue, schedule.name)
        if schedule.former_app:
            await self._wait_for_workers_of(schedule.former_app)
            names.append(schedule.name_in(schedule.former_app))
        stored = await client.share(ScheduleStore).read()
        if former := max((it for it in names if it in stored.definitions), key=stored.left_off, default=None):
            return self._going_on_from(stored.definitions[former], stored.left_off(former), started)
        return started

    async def _wait_for_workers_of(self, app: str) -> None:
        """Until the schedule has none under its name in that app."""
        former, lines = self._schedule.name_in(app), Throttle(1, period=60)
        with suppress(NotFound):
            while (await self._client.group(former, ticks_of(app))).members:
                if lines.allows():
                    log.warning("%s: it waits for the workers of %s to stop", self._schedule.name, former)
                await asyncio.sleep(_RENAME_POLL)

    async def _tick(self) -> None:
        timetable, now = self._schedule.timetable, max(self._next, self._client.clock.now())
        first = self._next if self._schedule.missed == "all" else timetable.latest(self._next, now)
        self._next = await self._schedule.publish_ticks(self._client, first, now)
