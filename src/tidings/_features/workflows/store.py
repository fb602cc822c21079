"""WorkflowStore: one workflow's topics, as a client reads and writes them."""

import asyncio
import random
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from msgspec.structs import replace

from tidings._features.workflows.index import HistoryIndex
from tidings._features.workflows.inputs import INPUT, Cancel, Input, Resume, Tick, Work
from tidings._features.workflows.save_log import SaveLog
from tidings.commands import operation_store, workflow_links
from tidings.extend import (
    APPEND_BYTES,
    APPEND_RECORDS,
    Backoff,
    Client,
    Component,
    EngineError,
    OutgoingRecord,
    PublishError,
    TopicSpec,
    cloudevents,
    limits,
    packing,
    partition_of,
    wait_for_event,
)

# Reading each record back as it comes would cost about as much as writing it.
_REST = 0.05

Write = tuple[TopicSpec, OutgoingRecord]


class WorkflowStore(Component):
    """The replica of a workflow's history, and the maker of its records. Call `open` before making any."""

    def __init__(self, client: Client, name: str, partitions: int = 12) -> None:
        self.client = client
        self.name = name
        self.history = workflow_links.history_of(name)
        self.inputs = workflow_links.inputs_of(name, partitions)
        self.last_term = 0  # The highest that this worker has taken, which a loss may have removed.
        self.on_reload: set[Callable[[], None]] = set()  # Called when the engine has lost records.
        self.on_loss: set[Callable[[], None]] = set()  # Called after that, once each save log has the loss.
        self.save_logs: dict[tuple[str, int], SaveLog] = {}  # By subscription and partition.
        # A mark that went on past a loss would end in a record that is there, and so say that nothing was lost.
        self.replica = client.replica(
            self.history.name, partial(HistoryIndex, self._rest), checks_each_read=True, on_load=self._loaded
        )
        self._operations = operation_store.OPERATIONS
        self._random = random.Random()  # Asking the system for each id would let go of Python's lock.
        self._has_loaded = False
        self._catching_up = 0
        self._hurry = asyncio.Event()
        self._last_read = 0.0
        self._reached: dict[int, int] = {}  # By partition: an offset that the history is known to end at or after.
        self.outage = Backoff(f"storing the runs of {name!r}")

    @property
    def index(self) -> HistoryIndex:
        return self.replica.state

    @property
    def reached(self) -> int:
        """An offset of the history that is above all that this worker has written or read."""
        return max(self._reached.get(0, 0), self.index.mark.end)

    async def open(self) -> None:
        specs = await self.client.ensure(self.history, self.inputs, self._operations)
        self.history, self.inputs, self._operations = specs

    async def catch_up(self) -> None:
        """Wait until the index has all that was stored before this call."""
        self._catching_up += 1
        self._hurry.set()
        try:
            await self.replica.catch_up()
        finally:
            self._catching_up -= 1

    async def close(self) -> None:
        await self.replica.close()

    # Making records

    def history_record(self, name: bytes, value: bytes | None) -> Write:
        return self._write(self.history, name, value)

    def removals(self, names: Iterable[bytes]) -> list[Write]:
        """Tombstones. There is one for each step, and they share an envelope, which nothing reads."""
        spec, envelope = self.history, self._envelope()
        return [(spec, OutgoingRecord(spec.name, name, None, envelope, 0)) for name in names]

    def input(self, key: bytes, content: Tick | Cancel | Resume) -> Write:
        return self._write(self.inputs, key, INPUT.encode(Input(content)))

    def work(self, run_id: str, work: Work) -> Write:
        """It has the run's id, so that its dead letter has."""
        key = b"%s/%s" % (work.key[: limits.KEY_BYTES - len(work.lane) - 1], work.lane.encode())
        spec, record = self._write(self.inputs, key, INPUT.encode(Input(work)))
        record.attributes["id"], record.partition = run_id, self.partition_of(work.key)
        return spec, record

    def update(
        self, run_id: str, entry: operation_store.OperationEntry, data_keys: tuple[packing.DataKeyName, ...] = ()
    ) -> Write:
        """Give the run's `data_keys` with an entry that may quote its events."""
        if data_keys:
            entry = self.client.packer.derived.hide(replace(entry, data_keys=data_keys))
        key = operation_store.operation_key(self.name, run_id)
        return self._write(self._operations, key, operation_store.ENTRY.encode(entry))

    def new_id(self) -> str:
        return self._random.randbytes(8).hex()

    def partition_of(self, key: bytes) -> int:
        return partition_of(key, self.inputs.partitions)

    # Storing them

    async def append(self, writes: Sequence[Write]) -> dict[int, int]:
        """Returns the last offset in each partition of the history. After a PublishError any may be stored."""
        offsets: dict[int, int] = {}
        known = self._reached.copy()
        for part in [writes] if len(writes) == 1 else _parts(writes):
            for (spec, record), result in zip(part, await self.client.append(part), strict=True):
                if isinstance(result, PublishError):
                    self.client.forget(spec.name)
                    await self.open()  # A restore may have taken the topic.
                    raise result
                if spec.name == self.history.name:
                    offsets[record.partition] = result
        for partition, offset in offsets.items():
            if offset < known.get(partition, 0):  # It has the offset of a lost record, as the replica has yet to find.
                self.replica.reset()
                self._forget_what_was_read()
                break
            reached = self._reached.get(partition, 0)
            self._reached[partition] = max(reached, offset + 1, self.replica.position(partition))
        return offsets

    async def keep_appending(self, writes: Sequence[Write], check: Callable[[], None] = lambda: None) -> dict[int, int]:
        """Like `append`, through outages. `check` is called before each try, and may raise."""
        while True:
            check()
            try:
                offsets = await self.append(writes)
            except EngineError as error:
                await self.outage.pause(error)
            else:
                self.outage.end()
                return offsets

    def _write(self, spec: TopicSpec, key: bytes, value: bytes | None) -> Write:
        return spec, OutgoingRecord(spec.name, key, value, self._envelope(), 0 if spec.partitions == 1 else -1)

    def _envelope(self) -> dict[str, str]:
        return {
            "specversion": "1.0",
            "id": self.new_id(),
            "source": self.client.source,
            "type": self.name,
            "time": cloudevents.format_time(self.client.clock.now()),
        }

    async def _rest(self) -> None:
        if not self._catching_up and time.monotonic() - self._last_read < _REST:
            self._hurry.clear()
            await wait_for_event(self._hurry, _REST)
        self._last_read = time.monotonic()

    def _loaded(self, old: HistoryIndex) -> None:
        self.index.end_load()
        if self._has_loaded:
            self._forget_what_was_read()
            for saves in self.save_logs.values():
                saves.losses.append(old.mark)
            for listener in self.on_loss:
                listener()
        self._has_loaded = True

    def _forget_what_was_read(self) -> None:
        self._reached = {}
        for listener in self.on_reload:
            listener()


def _parts(writes: Sequence[Write]) -> Iterator[Sequence[Write]]:
    first = size = 0
    for at, (_, record) in enumerate(writes):
        size += (added := len(record.value or b"") + len(record.key or b""))
        if at > first and (at - first == APPEND_RECORDS or size > APPEND_BYTES):
            yield writes[first:at]
            first, size = at, added
    if writes:
        yield writes[first:]
