"""The erasure of what a workflow keeps of erasable events.

A run has the data keys of the event that started it, and of each that it has taken. Its request, steps and ending are
stored encrypted with all of them, and an event that waits with its own. A run that loses one can neither go on
nor be undone. The result that a step records in the app's database is encrypted in the same way.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

from msgspec.structs import replace

from tidings._features.workflows.archive import EndedRun
from tidings._features.workflows.state import Change, KeyState, Run, Step
from tidings.extend import Client, Format, Unavailable, packing


class StepResult(packing.Derived):
    """The encoded result of a step in a database, as that database keeps it for a run with data keys."""

    result: bytes = b""

    def without_data(self) -> Self:
        return replace(self, result=b"")


_STEP_RESULT = Format("encrypted result of a step", 1, StepResult)


def result_hider(client: Client, run: Run) -> Callable[[bytes], bytes]:
    """A function from a step's encoded result to what its database is to keep. It can be called on any thread."""
    data_keys = run.data_keys
    hide: Callable[[StepResult], StepResult] = client.packer.derived.hider(data_keys) if data_keys else lambda it: it

    def hidden(result: bytes) -> bytes:
        if not data_keys and not packing.is_packed(result):
            return result
        return packing.MAGIC + _STEP_RESULT.encode(hide(StepResult(result, data_keys=data_keys)))

    return hidden


async def revealed_result(client: Client, kept: bytes) -> bytes:
    """Raises Unavailable if it has just been erased. The run then ends for that, before the step's next attempt."""
    if not packing.is_packed(kept):
        return kept
    cipher, stored = client.packer.derived, _STEP_RESULT.decode(kept.removeprefix(packing.MAGIC))
    if stored.data_keys:
        await cipher.learn(stored.data_keys)
        if cipher.is_erased(stored):
            raise Unavailable("the step's result has been erased")
    return cipher.reveal(stored).result


def hidden_change(client: Client, run: Run | None, change: Change) -> Change:
    """The change as it is to be stored. `run` is the one that its steps belong to."""
    steps = {id: step and _step_of(run, step) for id, step in change.steps.items()}
    return _converted(replace(change, steps=steps), client.packer.derived.hide)


def hidden_end(client: Client, ended: EndedRun) -> EndedRun:
    if not ended.run.data_keys:
        return ended
    hide = client.packer.derived.hide
    return replace(ended, run=hide(ended.run), steps=[hide(_step_of(ended.run, it)) for it in ended.steps])


def revealed_end(client: Client, ended: EndedRun) -> EndedRun:
    if not ended.run.data_keys:
        return ended
    reveal = client.packer.derived.reveal
    return replace(ended, run=reveal(ended.run), steps=list(map(reveal, ended.steps)))


def reveal_state(client: Client, state: KeyState) -> KeyState:
    """Decrypt a state that has just been read."""
    if state.has_data_keys:
        state.load([_converted(state.whole(), client.packer.derived.reveal)])
    return state


def data_keys_in(state: KeyState) -> Iterator[packing.DataKeyName]:
    for value in state.run, *state.queue.values(), *state.kept.values():
        yield from value.data_keys if value else ()


def _step_of(run: Run | None, step: Step) -> Step:
    return replace(step, data_keys=run.data_keys) if run else step


def _converted(change: Change, convert: Callable[[Any], Any]) -> Change:
    def each(values: Mapping[str, object]) -> dict[str, Any]:
        return {name: value and convert(value) for name, value in values.items()}

    run = change.run and convert(change.run)
    return replace(change, run=run, steps=each(change.steps), queue=each(change.queue), kept=each(change.kept))
