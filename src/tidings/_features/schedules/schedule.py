"""Schedule: the declaration that `@app.cron` and `@app.every` make."""

import typing
from collections.abc import Callable
from datetime import datetime
from typing import Any, Required, TypedDict

from msgspec import Struct

from tidings._features.schedules.store import Missed
from tidings._features.schedules.timetable import Timetable
from tidings.extend import (
    Client,
    ConfigurationError,
    Duration,
    Injectable,
    InternalTopic,
    OutgoingRecord,
    Retry,
    Subscription,
    VersionedJson,
    derived_id,
    event_record,
    limits,
)

_TICKS_AT_ONCE = 100
_TICKS_KEPT = 7 * 86_400
_TICK_FORMAT = 1


class ScheduleOptions(TypedDict, total=False):
    """The keyword options of `@app.cron` and `@app.every`."""

    name: Required[str]
    missed: Missed
    retry: Retry
    timeout: Duration | None


class Tick(Struct):
    """The event which says that a schedule is due."""

    schedule: str
    due: datetime
    format: int = _TICK_FORMAT


def ticks_of(app: str) -> str:
    """Each app has a topic, so that one that is down has no backlog of other apps' ticks."""
    return limits.TICKS_PREFIX + app


class Schedule:
    """A timetable with the function that runs at its due times, and the topic of its ticks."""

    def __init__(
        self,
        app: str,
        timetable: Timetable,
        function: Callable[..., Any],
        options: ScheduleOptions,
        renamed_from: str | None = None,
    ) -> None:
        if unknown := options.keys() - ScheduleOptions.__annotations__:
            raise ConfigurationError(f"a schedule has no option {', '.join(sorted(unknown))}")
        if "name" not in options:
            raise ConfigurationError("a schedule needs a name, so that renaming its function keeps its history")
        self.timetable = timetable
        self.missed = options.get("missed", "latest")
        self.topic = InternalTopic(
            ticks_of(app),
            Tick,
            key="schedule",
            subject="{schedule}",
            retention=_TICKS_KEPT,
            codec=VersionedJson("tick", _TICK_FORMAT, Tick),
        )
        self._app = app
        try:
            self.injectable = Injectable.handler(function, False)
        except ConfigurationError:
            shape = "(due) or (due, message), and have a default or a resource's type for any other parameter"
            raise ConfigurationError(f"schedule {options['name']!r}: its function must take {shape}") from None
        passed_on: Any = {name: value for name, value in options.items() if name != "missed"}
        self._options = passed_on
        self.name = Subscription(app, self.topic, function, passed_on).name
        self.former_app = renamed_from
        if self.missed not in typing.get_args(Missed):
            raise ConfigurationError(f'{self.name}: missed must be "latest", "all" or "none", not {self.missed!r}')

    def name_in(self, app: str) -> str:
        return app + self.name.removeprefix(self._app)

    async def publish_ticks(self, client: Client, first: float, now: float) -> float:
        """Publish some of those that are due, from the `first` on. Returns the time of the next."""

        def record(due: float) -> OutgoingRecord:
            tick, id = Tick(self.name, self.timetable.local(due)), derived_id(self.name, due)
            return event_record(self.topic, tick, client.source, client.clock.stamp(), id)

        times = [first]
        while (following := self.timetable.after(times[-1])) <= now and len(times) < _TICKS_AT_ONCE:
            times.append(following)
        await client.publish_records(self.topic, map(record, times))
        return following

    def subscription(self, handler: Callable[..., object]) -> Subscription:
        # With one place, not even a redriven tick can run beside another.
        options: Any = {**self._options, "subject": self.name, "concurrency": 1}
        return Subscription(self._app, self.topic, handler, options)
