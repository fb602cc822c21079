"""Tuning of the garbage collector, which only a command that owns its process may do."""

import gc
import sys

from tidings._features.tables import TableLoader
from tidings._features.workflows.extension import WorkflowExtension
from tidings.extend import AppCore, AppLike

# Python's own thresholds, by release. Any other is the program's choice, and stays.
_DEFAULTS = (700, 2000)
_THRESHOLD = 50_000
_MANY_SUBSCRIPTIONS = 200


def tune_collector(app: AppLike | None = None) -> None:
    """Collect less often, if the program serves HTTP or its app holds many objects at once.

    More objects than the default threshold look long-lived. They bring on a collection of the whole heap every second
    or so, which finds nothing.
    """
    if gc.get_threshold()[0] in _DEFAULTS and (_serves_http() or (app and _holds_many_objects(AppCore.of(app)))):
        gc.set_threshold(_THRESHOLD)


def _serves_http() -> bool:
    """A few dozen requests that wait for the engine are enough to pass the threshold."""
    return any(name.startswith(("tidings._http.gateway", "tidings._http.proxy")) for name in list(sys.modules))


def _holds_many_objects(core: AppCore) -> bool:
    return bool(
        len(core.subscriptions) >= _MANY_SUBSCRIPTIONS  # Their start and stop would be mostly collections.
        or any(it.batching for it in core.subscriptions.values())  # Views and mirrors too hold thousands of events.
        or core.extensions(WorkflowExtension)  # Its runs wait for the engine at each step.
        or core.extensions(TableLoader)  # Its load would be mostly collections that go over its entities.
    )
