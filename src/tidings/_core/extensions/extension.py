"""Extension: the life cycle of a feature that is attached to an app."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, fields
from enum import IntEnum
from typing import Any, Literal

from tidings._base.model.command import Command
from tidings._base.model.signatures import Injectable
from tidings._base.model.subscription import Subscription
from tidings._base.model.topic import Topic
from tidings._base.runtime.component import Component
from tidings._core.worker.worker import Worker


class StartOrder(IntEnum):
    """When an extension starts. Those of one value start in the order in which they were attached."""

    FIRST = 0
    BEFORE_HANDLERS = 1
    AFTER_HANDLERS = 2
    LAST = 3


@dataclass(frozen=True)
class Description:
    """What an extension does, for `tidings asyncapi`, `tidings schema check` and `tidings keda`."""

    publishes: Sequence[Topic[Any]] = ()
    calls: Sequence[Command[Any, Any]] = ()
    responds: Sequence[tuple[Command[Any, Any], Callable[..., object]]] = ()  # Each with its function.
    subscriptions: Sequence[Subscription] = ()  # Those that it starts itself, with `Worker.subscribe`.
    streams: Sequence[tuple[str, Topic[Any]]] = ()  # Topics that it reads with no subscription, each with a reader.
    # Places on other brokers: a connector's name, what it does there, the address, and the topic that it joins.
    brokers: Sequence[tuple[str, Literal["send", "receive"], str, Topic[Any]]] = ()
    stays_up_for: Sequence[str] = ()  # Work that no backlog shows, such as "a schedule". It needs one worker at least.
    injects: Sequence[Injectable] = ()  # Those that it will bind. Their resources are checked before anything starts.
    injects_any: Sequence[str] = ()  # Work that names its resources only as it runs, such as "a workflow".

    @classmethod
    def merge(cls, descriptions: Iterable["Description"]) -> "Description":
        """One description with all that these have, in order."""
        parts = list(descriptions)
        return cls(*([item for part in parts for item in getattr(part, field.name)] for field in fields(cls)))


class Extension(Component):
    """A feature that starts whenever its app runs. Subclass it, and give an instance to `App.attach`.

    When the app stops, `worker.stopping` is set and its handlers and tasks finish. Then each extension whose `start`
    was called is closed, the last to start first.

    An app may run on several event loops at once. Keep the state of one run in a `Component`, with `worker.add`.
    """

    start_order = StartOrder.BEFORE_HANDLERS
    # A kind and a name, such as ("leader", "shop.sweep"). An app refuses a second extension with the same.
    identity: tuple[str, str] | None = None
    # What `tidings run` lists it as, in place of the kind in its identity.
    label: str | None = None
    # Whether it may be attached while the app runs. It is then started in the background.
    attaches_late = False

    def describe(self) -> Description:
        """It must need no engine. By default the extension is taken to have work of its own."""
        return Description(stays_up_for=[f"the attached {type(self).__name__}"])

    async def start(self, worker: Worker) -> None:
        """Set its work going with `worker.spawn`, `elect` or `subscribe`. If it raises, the app does not start."""


class StartFunction(Extension):
    """The extension that `App.attach` makes of an async function."""

    def __init__(self, function: Callable[[Worker], Awaitable[object]]) -> None:
        self._function = function

    def describe(self) -> Description:
        owner = getattr(self._function, "__self__", self._function)
        return Description(stays_up_for=[f"the attached {getattr(owner, '__name__', type(owner).__name__)}"])

    async def start(self, worker: Worker) -> None:
        await self._function(worker)
