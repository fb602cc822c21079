"""ScheduleStore: each schedule's definition and last run, kept in a compacted topic."""

from collections.abc import Callable
from functools import partial
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from tidings._features.schedules.timetable import Timetable
from tidings.extend import Backoff, Batch, Client, Component, Format, TopicSpec, wait_for_event

SCHEDULES = TopicSpec("tidings.schedules", 1, retention=86_400, compacted=True)

Missed = Literal["latest", "all", "none"]

INSTANT = 0.001  # No two due times are closer.


class ScheduleDefinition(Struct):
    """A schedule as its leader last stored it."""

    timetable: Timetable
    missed: Missed
    since: float  # When this timetable first ran. No earlier time is due.


class ScheduleRun(Struct):
    """The stored state of a schedule's run for one due time."""

    due: float
    tick: int  # The offset of the one tick that may run for this due time.
    state: Literal["running", "succeeded", "retrying", "failed"]
    changed: float


_DEFINITION = Format("schedule", 1, ScheduleDefinition)
_RUN = Format("run of a schedule", 1, ScheduleRun)


# The tick of a run from before a move. The first of its due time to be delivered takes its place.
MOVED = -1


def moved_entry(key: bytes | None, value: bytes, translate: Callable[[int], int]) -> bytes:
    return _RUN.encode(replace(_RUN.decode(value), tick=MOVED)) if key and key.startswith(b"run/") else value


class StoredSchedules:
    """The definition and the last run of each schedule, by name, as far as the topic has been read."""

    def __init__(self) -> None:
        self.definitions: dict[str, ScheduleDefinition] = {}
        self.runs: dict[str, ScheduleRun] = {}

    def apply(self, batch: Batch) -> None:
        for record in batch.records:
            kind, _, name = (record.key or b"").decode(errors="replace").partition("/")
            if kind == "definition" and record.value:
                self.definitions[name] = _DEFINITION.decode(record.value)
            elif kind == "run" and record.value:
                run = _RUN.decode(record.value)
                # A worker that was frozen may report an old run late.
                if name not in self.runs or run.due >= self.runs[name].due:
                    self.runs[name] = run

    def left_off(self, name: str) -> float:
        """The time after which a schedule that is defined has ended no run."""
        since, last = self.definitions[name].since, self.runs.get(name)
        if last is None:
            return since
        return max(since, last.due if last.state in ("succeeded", "failed") else last.due - INSTANT)


class ScheduleStore(Component):
    """One client's access to the topic of schedules. All its methods but `read` wait through outages."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._replica = client.replica(SCHEDULES.name, StoredSchedules)
        self._outage = Backoff("keeping track of schedules")

    async def read(self) -> StoredSchedules:
        """All that was stored before this call."""
        await self._replica.catch_up()
        return self._replica.state

    async def last_run(self, name: str) -> ScheduleRun | None:
        return (await self._outage.outlast(self.read)).runs.get(name)

    async def save_run(self, name: str, run: ScheduleRun) -> None:
        await self._write(f"run/{name}", _RUN.encode(run))

    async def define(self, name: str, definition: ScheduleDefinition) -> None:
        """Store the definition, unless the replica has it already."""
        if self._replica.state.definitions.get(name) != definition:
            await self._write(f"definition/{name}", _DEFINITION.encode(definition))

    async def keep_defined(self, name: str, definition: ScheduleDefinition) -> None:
        """Store the definition again whenever the engine has lost it, for ever."""
        with self._replica.watch(f"definition/{name}".encode()) as changed:
            while True:
                await self.define(name, definition)
                await wait_for_event(changed)

    async def close(self) -> None:
        await self._replica.close()

    async def _write(self, key: str, value: bytes) -> None:
        write = partial(self._client.write, SCHEDULES, key.encode(), value)
        await self._outage.outlast(lambda: self._replica.read_back(write))
