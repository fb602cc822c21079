"""SaveLog: the progress that a worker has saved in one partition, each with how far the history reached by then."""

from dataclasses import dataclass
from math import inf

from tidings._features.workflows.machine import REMEMBERED_FOR
from tidings.extend import Mark, RegisteredSubscription, SavedProgress

_MOST_SAVES = 64
_SAFE_TO_REPEAT = REMEMBERED_FOR - 86_400
# Going back past another worker's turn repeats all of it, and a key knows only its latest events for repeats.
_SHORT_TURN = 300.0


@dataclass(slots=True)
class Save:
    """Progress that was saved for a claim, or granted with it."""

    progress: SavedProgress | None
    reached: float  # An offset of the history, below which lies all that its settled events did.
    replaced: float = inf  # When the next was saved or the claim ended, and so about when later events were settled.


class SaveLog:
    """It outlasts claims and memberships, since the outage in which an engine loses records often ends those too."""

    def __init__(self, registered: RegisteredSubscription) -> None:
        self.registered = registered
        self.losses: list[Mark] = []  # What had been read before each loss that it has yet to go back for.
        self._saves: list[Save] = []

    def leads_to(self, granted: SavedProgress | None, now: float) -> bool:
        """Whether other workers have done little or nothing with the partition since the last save."""
        return any(it.progress == granted or now - it.replaced < _SHORT_TURN for it in self._saves)

    def add(self, save: Save, now: float) -> None:
        self.end(now)
        self._saves.append(save)
        if len(self._saves) > _MOST_SAVES:
            self._thin_out(now)

    def end(self, now: float) -> None:
        """From now on, the last save may no longer be the partition's progress."""
        if self._saves:
            self._saves[-1].replaced = min(self._saves[-1].replaced, now)

    def safe(self, kept: int, now: float) -> Save:
        """The one to go back to, if the history is as it was below the offset `kept`."""
        recent = [it for it in self._saves if it.replaced > now - _SAFE_TO_REPEAT] or self._saves[-1:]
        # The history went on from there, so this save is older than a backup that has no more than `kept`.
        return next((it for it in reversed(recent) if it.reached < kept), recent[0])

    def went_back(self, save: Save, losses: int) -> None:
        """Forget the later saves, and the first so many losses."""
        while self._saves and self._saves[-1] is not save:
            self._saves.pop()
        del self.losses[:losses]

    def _thin_out(self, now: float) -> None:
        """Remove the one whose neighbours are the closest for their age."""
        saves = self._saves

        def gap(at: int) -> float:
            before, after = saves[at - 1].replaced, saves[at].replaced
            return (after - before) / (1 + abs(now - after))

        del saves[min(range(1, len(saves) - 1), key=gap)]
