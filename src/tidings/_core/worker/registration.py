"""The registration of subscriptions in the catalogue, and the reading of their saved progress."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from tidings._base.errors import ConfigurationError, NotFound
from tidings._base.model.cloudevents import attribute_text
from tidings._base.model.durations import seconds
from tidings._base.model.moments import resolve_moment
from tidings._base.model.subscription import Subscription
from tidings._base.model.topic import Topic
from tidings._base.runtime.tasks import in_parts
from tidings._core.catalogue.catalogue import (
    CATALOGUE,
    DECLARATIONS,
    REGISTRATIONS,
    Catalogue,
    Registration,
    Replay,
    TopicDeclaration,
)
from tidings._core.catalogue.declarations import declaration_of, reader_of
from tidings._core.catalogue.first_names import FIRST_NAMES, keep_first_names_apart
from tidings._core.catalogue.replays import Replays
from tidings._core.catalogue.times import locate_time
from tidings._core.client.connection import Connection
from tidings._core.client.election import ELECTIONS
from tidings._core.dead_letters.store import DEAD_LETTERS, DeadLetterStore, StoredLetter
from tidings._core.scheduler.checkpoint import Checkpoint
from tidings._core.worker.hold_store import inspect_group
from tidings.engines.interface import Engine, SavedProgress


@dataclass(frozen=True)
class RegisteredSubscription:
    """A subscription as the catalogue knows it, which is all that an operator's tools have."""

    name: str
    registration: Registration
    letter_store: DeadLetterStore
    catalogue: Catalogue

    @classmethod
    async def of(cls, connection: Connection, name: str, registration: Registration) -> "RegisteredSubscription":
        """Make one from its entry in the catalogue. The topic of dead letters is created if it is missing."""
        [letters] = await connection.ensure(DEAD_LETTERS)
        return cls(
            name, registration, DeadLetterStore(connection, letters, name, registration.topic), connection.catalogue
        )

    @property
    def topic(self) -> str:
        return self.registration.topic

    @property
    def replays(self) -> Replays:
        """The replays that have been asked of it."""
        return Replays(self.catalogue, self.name)

    @property
    def letters_from(self) -> int:
        """The offset at which its dead letters begin. Any of its workers may lower it, with `put_letter`."""
        latest = self.catalogue.get(REGISTRATIONS, self.name) or self.registration
        return min(self.registration.letters_from, latest.letters_from)

    async def put_letter(self, letter: StoredLetter) -> int:
        """Store a dead letter, and return its offset. After a loss that may lie below where its letters began."""
        offset = await self.letter_store.put(letter)
        if offset < self.letters_from:
            await self.catalogue.refresh()
            if entry := self.catalogue.get(REGISTRATIONS, self.name):
                # Not to this offset, since another worker may be entering a lower one.
                await self.catalogue.put(REGISTRATIONS, self.name, replace(entry, letters_from=0))
                await self.catalogue.refresh()
        return offset

    def replay(self) -> Replay | None:
        """Its replays as one: the highest epoch, and the lowest offsets."""
        return self.replays.merged()

    async def request_replay(self, engine: Engine, offsets: list[int], *, reapply: bool = False) -> None:
        """Make the events from these offsets on unsettled again, besides those that earlier replays still owe."""
        await self.catalogue.refresh()
        ends = await engine.locate(self.topic, "end")
        progress = (await inspect_group(self.letter_store.connection, self.name, self.topic)).progress
        saved = {partition: self._saved(partition, progress.get(partition)) for partition in range(len(ends))}
        await self.replays.request(offsets, ends if reapply else [], saved)

    def checkpoint(self, partition: int, progress: SavedProgress | None) -> Checkpoint:
        """Where the subscription stands in a partition, counting replays that no worker has acted on yet."""
        return self.replays.applied_to(self._saved(partition, progress), partition)

    def _saved(self, partition: int, progress: SavedProgress | None) -> Checkpoint:
        start = self.registration.start
        # A partition that an operator added to a Kafka topic later has no offset in the list.
        first = Checkpoint(start[partition] if partition < len(start) else 0, self.letters_from)
        return Checkpoint.restore(progress, first)


async def register(connection: Connection, subscriptions: Sequence[Subscription]) -> list[RegisteredSubscription]:
    """Create what the subscriptions need, all at once, so that a refusal can list everything that is missing."""
    for subscription in subscriptions:
        subscription.topic.prepare()
    elections = [ELECTIONS] if any(subscription.exclusive for subscription in subscriptions) else []
    topics = [each.topic for each in subscriptions] + [each.to.topic for each in subscriptions if each.to]
    await connection.ensure_readable(CATALOGUE, DEAD_LETTERS, *elections, *topics)
    await connection.catalogue.refresh()
    return await _register(connection, subscriptions)


async def _register(connection: Connection, subscriptions: Sequence[Subscription]) -> list[RegisteredSubscription]:
    """Each step is taken for all of them together, so that they share its look-ups and its appends."""
    catalogue, registered = connection.catalogue, []
    for each in subscriptions:
        entry = Registration(each.app, each.topic.name, [], 0, _describe(each))
        registered.append(await RegisteredSubscription.of(connection, each.name, entry))
    pairs = list(zip(subscriptions, registered, strict=True))
    if new := [(each, it) for each, it in pairs if catalogue.get(REGISTRATIONS, each.name) is None]:
        now = connection.clock.now()
        starts = await in_parts(
            locate_time(connection.engine, catalogue, it.topic, resolve_moment(each.start, now)) for each, it in new
        )
        letters = await connection.engine.locate(DEAD_LETTERS.name, "end")
        for (_, it), start in zip(new, starts, strict=True):
            it.registration.start, it.registration.letters_from = start, letters[it.letter_store.partition]
        # Looking again after locating means that of two first workers, neither starts later than the other began.
        await catalogue.refresh()
    changed = {it.name for it in registered if _take_up_known(catalogue, it)}
    await keep_first_names_apart(catalogue, subscriptions)

    async def enter(subscription: Subscription, entry: Registration) -> None:
        topic, name = subscription.topic, subscription.name
        if not topic.internal:
            await connection.contracts.enter_reader(topic.name, name, reader_of(connection.source, subscription))
        if name in changed:
            await catalogue.put(REGISTRATIONS, name, entry)
        if subscription.refuses_release_0_1:
            await Replays(catalogue, name).refuse_release_0_1()

    await in_parts(enter(each, it.registration) for each, it in pairs)
    await _declare(connection, [each.topic for each in subscriptions])
    return registered


def _take_up_known(catalogue: Catalogue, registered: RegisteredSubscription) -> bool:
    """Keep the start of a subscription that is in the catalogue. Returns whether its entry has to be written."""
    name, entry = registered.name, registered.registration
    if known := catalogue.get(REGISTRATIONS, name):
        if (known.app, known.topic) != (entry.app, entry.topic):
            raise ConfigurationError(
                f"subscription {name!r} belongs to topic {known.topic!r} and app {known.app!r}. Give the one on "
                f"{entry.topic!r} a new name, or first run `tidings delete subscription {name}`"
            )
        entry.start, entry.letters_from = known.start, known.letters_from
    return entry != known


async def _declare(connection: Connection, topics: Sequence[Topic[Any]]) -> None:
    """A subscriber's declaration may be only a part of the publisher's, so it never replaces one that has a key."""
    catalogue, added = connection.catalogue, dict[str, TopicDeclaration]()
    for topic in topics:
        declared, ours = added.get(topic.name) or catalogue.get(DECLARATIONS, topic.name), declaration_of(topic)
        connection.warnings.compare_fields(topic.name, ours, declared)
        keyed = declared is not None and (declared.key is not None or declared.key_needs_code)
        if not topic.internal and (declared is None or (topic.key is not None and not keyed)):
            added[topic.name] = ours
    await in_parts(catalogue.put(DECLARATIONS, name, declaration) for name, declaration in added.items())


async def register_again(connection: Connection, subscription: Subscription, lost: Registration) -> None:
    """Enter a running subscription again, if the engine was restored to a time before it was registered."""
    catalogue, engine = connection.catalogue, connection.engine
    await catalogue.refresh()
    if catalogue.get(REGISTRATIONS, subscription.name) is not None:
        return
    try:
        ends = await engine.locate(lost.topic, "end")
    except NotFound:  # Registering must not bring a deleted topic's entries back.
        return
    lost.start = [min(start, end) for start, end in zip(lost.start, ends, strict=False)]
    lost.letters_from = 0  # Its newest letters may lie below where its first ones did.
    if subscription.first_name.full != subscription.name:
        await catalogue.put(FIRST_NAMES, subscription.name, subscription.first_name)
    await catalogue.put(REGISTRATIONS, subscription.name, lost)
    await catalogue.refresh()
    await _register(connection, [subscription])


def _describe(subscription: Subscription) -> dict[str, Any]:
    return {
        "handler": subscription.handler_name,
        "concurrency": subscription.concurrency,
        "batch": subscription.batching and subscription.batching.size,
        "attempts": 1 if subscription.at_most_once else subscription.retry.attempts,
        "outage": seconds(subscription.retry.outage, "outage", zero=True),
        "timeout": subscription.timeout if subscription.timeout < math.inf else None,
        "ordered": subscription.ordered,
        "exclusive": subscription.exclusive,
        "rate": subscription.rate,
        "on_dead": subscription.on_dead,
        "at_most_once": subscription.at_most_once,
        **({"to": subscription.to.topic.name} if subscription.to else {}),
        **({"limit": subscription.limit.describe()} if subscription.limit else {}),
        **({"database": True} if subscription.in_database else {}),
        **({} if subscription.replays_dead_letters else {"replayable": False}),
        **_describe_filters(subscription),
    }


def _describe_filters(subscription: Subscription) -> dict[str, Any]:
    filters: dict[str, Any] = dict(subscription.filters)
    if "attributes" in filters:
        filters["attributes"] = {name: attribute_text(name, value) for name, value in filters["attributes"].items()}
    return filters | ({"where": True} if subscription.has_where else {})
