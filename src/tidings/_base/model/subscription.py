"""A subscription: a handler on a topic, with its options checked."""

import inspect
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from dataclasses import dataclass
from typing import Any, Concatenate, Generic, Literal, NamedTuple, ParamSpec, Protocol, Required, TypedDict, TypeVar

from tidings._base import limits
from tidings._base.errors import ConfigurationError
from tidings._base.model.counters import Counters
from tidings._base.model.durations import Duration, seconds
from tidings._base.model.filters import envelope_filter
from tidings._base.model.limit import Limit, checked_limit
from tidings._base.model.log import Batch, Record
from tidings._base.model.message import Message
from tidings._base.model.moments import Moment, resolve_moment
from tidings._base.model.outgoing_records import Attributes
from tidings._base.model.outputs import Target
from tidings._base.model.redaction import applied
from tidings._base.model.retry import Retry
from tidings._base.model.signatures import Function, Injectable, is_async, name_of
from tidings._base.model.topic import Topic

T = TypeVar("T")
R = TypeVar("R")
P = ParamSpec("P")

DEFAULT_CONCURRENCY = 32  # The calls of one subscription that a worker runs at once, by default.
BATCH_SIZE = 500  # The most events in a batch, by default.

EventPredicate = Callable[[Any, Record], bool]  # A test of a decoded event and its record.
# Takes a subscription's name and an event's message, and gives what to enter for the time of the handler's call.
Hook = Callable[Concatenate[str, Message, ...], AbstractContextManager[object] | AbstractAsyncContextManager[object]]


class HandlerDecorator(Protocol[T]):
    """The decorator that `App.subscribe` gives. It returns the handler unchanged."""

    def __call__(self, handler: Callable[Concatenate[T, P], R], /) -> Callable[Concatenate[T, P], R]: ...


class BatchHandlerDecorator(Protocol[T]):
    """The decorator that `App.subscribe_batch` gives. It returns the handler unchanged."""

    def __call__(self, handler: Callable[Concatenate[list[T], P], R], /) -> Callable[Concatenate[list[T], P], R]: ...


class SubscriptionOptions(TypedDict, Generic[T], total=False):
    """The options of `App.subscribe`. `Subscription` has their defaults."""

    name: Required[str]
    renamed_from: str | None
    new: bool
    concurrency: int
    retry: Retry
    timeout: Duration | None
    start: Moment
    ordered: bool
    exclusive: bool
    rate: float | None
    limit: Limit[T] | None
    on_dead: Literal["continue", "hold"]
    at_most_once: bool
    subject: str | None
    attributes: Attributes | None
    where: Callable[[T], object] | None


@dataclass(frozen=True)
class FailedAttempt:
    """A failed attempt. If it is `final`, the event has become a dead letter."""

    record: Record
    partition: int
    attempt: int
    error: BaseException
    final: bool


@dataclass(frozen=True)
class BatchOptions:
    """The options of a batch handler. A call takes up to `size` events, and waits up to `wait` seconds for them."""

    size: int
    wait: float

    @classmethod
    def checked(cls, size: int, wait: Duration) -> "BatchOptions":
        """The options from a decorator's arguments. Raises ConfigurationError if one is out of range."""
        if type(size) is not int or not 1 <= size <= limits.CONCURRENCY:
            raise ConfigurationError(f"a batch's size must be 1 to {limits.CONCURRENCY}, not {size!r}")
        return cls(size, seconds(wait, "a batch's wait", zero=True))

    @property
    def most_calls(self) -> int:
        """The highest concurrency that batches of this size allow."""
        return max(1, limits.CONCURRENCY // self.size)

    @property
    def usual_calls(self) -> int:
        """Few, since what arrives while all are under way makes the next batch larger."""
        return min(4, self.most_calls)


def check_origin(renamed_from: str | None, new: bool, *names: str) -> None:
    """Check the options by which an app or a subscription with these names says where it comes from."""
    if type(new) is not bool:
        raise ConfigurationError(f"new must be True or False, not {new!r}")
    if renamed_from is not None:
        limits.check_name(renamed_from, "what was renamed", 2 * limits.NAME_LENGTH + 1)
        if new:
            raise ConfigurationError("it is either renamed or new, so give only one of renamed_from and new=True")
        if renamed_from in names:
            raise ConfigurationError(f"renamed_from must be the old name, and {renamed_from!r} is the present one")


class FirstName(NamedTuple):
    """The name that a subscription had before any rename, from which the ids of what it publishes are derived."""

    app: str
    own: str

    @classmethod
    def of(cls, app: str, full: str) -> "FirstName":
        return cls(app, full.removeprefix(f"{app}."))

    @property
    def full(self) -> str:
        return f"{self.app}.{self.own}"


class Subscription:
    """A handler on a topic, with its name and its checked options."""

    def __init__(
        self,
        app: str,
        topic: Topic[Any],
        handler: Function,
        options: SubscriptionOptions[Any],
        batching: BatchOptions | None = None,
        to: Topic[Any] | None = None,
    ) -> None:
        if "name" not in options:
            raise ConfigurationError(
                'a subscription needs a name, under which its progress is kept: give its decorator `name="..."`'
            )
        self.app = app
        self.name = f"{app}.{limits.check_name(options['name'], 'a subscription')}"
        self.first_name = FirstName.of(app, self.name)  # A worker sets it from the catalogue as it starts.
        self.app_renamed_from: str | None = None
        self.topic = topic
        self.handler = handler
        self.batching = batching
        # Awaited before the key goes on. It also hears of what a handler cannot: time-outs, crashes, bad events.
        self.on_failure: Callable[[FailedAttempt], Awaitable[None]] | None = None
        # Called with a batch before which retention has removed events, ahead of any event of that batch.
        self.on_overtaken: Callable[[Batch], None] | None = None
        self.takes_erasures = False  # Its handler gets None for the notice that a key was erased, on any topic.
        self.infers_outages = True  # When False, events use up their attempts even while all calls fail.
        self.checks_each_read = False  # When True, it gets no event from after a loss before it has gone back.
        self.replays_dead_letters = True  # When False, a replay leaves the letters to a redrive.
        # Called with each batch as it is read, and may take events out of it.
        self.on_read: Callable[[Batch], None] | None = None
        self.limited_topic = topic  # The one whose events a limit's `by` gets, if the handler gets bytes.
        # The exclusive subscriptions, with itself, that count against one limit. They are started together.
        self.limit_sharers: tuple[str, ...] = ()
        self.has_expired: Callable[[Record], bool] | None = None  # True of an event that need not wait for a limit.
        self.in_database = False  # Its events take effect in the user's database, which may be restored.
        self.refuses_release_0_1 = False  # Workers of that release must not share it with this one's.
        # Makes the handler of the bound `injectable`, where that is a function inside the handler.
        self.wrap: Callable[[Function], Function] | None = None
        self.hooks: Sequence[Hook] = ()
        self.counters = Counters()
        try:
            if not isinstance(topic, Topic):
                raise ConfigurationError(f"it needs a Topic, not {topic!r}")
            self.to = None if to is None else Target(to)
            self._take_options(options)
            self._inspect_handler()
        except ConfigurationError as error:
            raise ConfigurationError(f"subscription {self.name!r}: {error}") from None

    def _take_options(self, options: SubscriptionOptions[Any]) -> None:
        if unknown := options.keys() - SubscriptionOptions.__annotations__:
            raise ConfigurationError(f"there is no option {', '.join(sorted(unknown))}")
        self.renamed_from = options.get("renamed_from")
        self.new = options.get("new", False)
        check_origin(self.renamed_from, self.new, self.name, self.name.removeprefix(f"{self.app}."))
        self.concurrency = options.get(
            "concurrency", self.batching.usual_calls if self.batching else DEFAULT_CONCURRENCY
        )
        self.retry = options.get("retry", Retry())
        timeout = options.get("timeout", 300)
        self.timeout = math.inf if timeout is None else seconds(timeout, "timeout")
        self.start = options.get("start", "beginning")
        self.ordered = options.get("ordered", True)
        self.rate = options.get("rate")
        self.limit = checked_limit(options.get("limit"), self.topic)
        spans_partitions = self.limit is not None and self.limit.spans_partitions(self.topic)
        self.exclusive = options.get("exclusive", False) or self.rate is not None or spans_partitions
        # Going on past a lost change of state would leave a wrong copy of the entity.
        self.on_dead = options.get("on_dead", "hold" if self.topic.compacted and self.ordered else "continue")
        self.at_most_once = options.get("at_most_once", False)
        self.filter = envelope_filter(options.get("subject"), options.get("attributes"))
        self.filters = {name: given for name in ("subject", "attributes") if (given := options.get(name))}
        self.where = options.get("where")
        self.has_where = self.where is not None  # It stays so after `take_filters`.

        resolve_moment(self.start, time.time())
        if type(self.concurrency) is not int or not 1 <= self.concurrency <= limits.CONCURRENCY:
            raise ConfigurationError(f"concurrency must be 1 to {limits.CONCURRENCY}, not {self.concurrency!r}")
        if self.batching and self.concurrency > self.batching.most_calls:
            raise ConfigurationError(f"a batch's size times concurrency must be at most {limits.CONCURRENCY}")
        if self.batching and self.at_most_once:
            raise ConfigurationError("a batch that fails runs again in parts, so it cannot go with at_most_once")
        if not isinstance(self.retry, Retry):
            raise ConfigurationError(f"retry must be a Retry, such as Retry(attempts=3), not {self.retry!r}")
        if self.rate is not None and not (isinstance(self.rate, int | float) and 0 < self.rate < math.inf):
            raise ConfigurationError(f"rate must be events per second, above zero, not {self.rate!r}")
        if self.on_dead not in ("continue", "hold"):
            raise ConfigurationError(f'on_dead must be "continue" or "hold", not {self.on_dead!r}')
        if self.on_dead == "hold" and not self.ordered:
            raise ConfigurationError('on_dead="hold" keeps a key in order, so it cannot go with ordered=False')
        if self.at_most_once and "retry" in options and self.retry.attempts > 1:
            raise ConfigurationError("at_most_once makes one attempt, so it cannot go with retry")
        if self.where is not None and (not callable(self.where) or is_async(self.where)):
            raise ConfigurationError("where must be a plain function of the event")

    def _inspect_handler(self) -> None:
        handler: Callable[..., object] = self.handler
        self.handler_name = name_of(handler)
        if not callable(handler) or inspect.isgeneratorfunction(handler) or inspect.isasyncgenfunction(handler):
            raise ConfigurationError(f"{self.handler_name} must be a plain or async function, with no yield")
        self.is_async = is_async(handler)
        try:
            self.injectable = Injectable.handler(handler, self.batching is not None)
        except ConfigurationError as error:
            raise ConfigurationError(f"{self.handler_name} {error}") from None
        self.takes_message = bool(self.injectable.asked)

    @property
    def queues_outputs(self) -> bool:
        """A database's handler puts its outputs in the outbox instead, with its transaction."""
        return self.to is not None and not self.in_database

    @property
    def former_names(self) -> list[str]:
        """The full names that it may have had, by its own `renamed_from` and its app's, the likeliest first."""
        apps = [self.app, *([self.app_renamed_from] if self.app_renamed_from else [])]
        names = [f"{app}.{self.renamed_from}" for app in apps] + [self.renamed_from] if self.renamed_from else []
        if self.app_renamed_from and not self.new:
            names.append(self.app_renamed_from + self.name.removeprefix(self.app))
        return names

    def take_filters(self) -> EventPredicate:
        """Leave filtering to a handler that must hear of the events which do not pass."""
        envelope, where, self.filter, self.where = self.filter, self.where, None, None

        def passes(event: Any, record: Record) -> bool:
            if envelope is not None and not envelope(record.attributes()):
                return False
            return where is None or bool(applied(where, event))

        return passes
