"""The rename of a subscription, which carries its progress, dead letters, replays, pause and ids to the new name.

Registering the new name is the step that makes it so. All before that can be repeated, and is done by one worker at a
time, once the old name has no workers. After it, the old name is deleted.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial

from msgspec.structs import replace

from tidings._base import limits
from tidings._base.errors import ConfigurationError, EngineError, NotFound
from tidings._base.model.formats import Format
from tidings._base.model.subscription import Subscription
from tidings._base.runtime.backoff import Backoff
from tidings._core.admin import audit
from tidings._core.admin.operations import Admin
from tidings._core.admin.status import workers_of
from tidings._core.catalogue.catalogue import (
    CATALOGUE,
    DELAYERS,
    PAUSES,
    REDRIVES,
    REGISTRATIONS,
    REPLAYS,
    Catalogue,
    EntryKind,
)
from tidings._core.catalogue.first_names import FIRST_NAMES, first_name_of
from tidings._core.client.connection import Connection
from tidings._core.client.election import ELECTIONS, election_group
from tidings._core.dead_letters.decisions import copy_letters
from tidings._core.dead_letters.store import DEAD_LETTERS
from tidings._core.worker.hold_store import inspect_group, join_group
from tidings._core.worker.registration import RegisteredSubscription
from tidings._core.worker.worker import Worker
from tidings.engines.interface import Claim, Membership

log = logging.getLogger("tidings.admin")

# By a subscription's old name: its new one.
RENAMES = EntryKind("rename", Format("rename entry", 1, str))

_POLL = 0.5


def earlier_names(catalogue: Catalogue, name: str) -> list[str]:
    """Those that were carried over to this one, the latest first."""
    renames, names = catalogue.all(RENAMES), [name]
    for later in names:
        names += [old for old, new in renames.items() if new == later and old not in names]
    return names[1:]


def predecessor(catalogue: Catalogue, subscription: Subscription) -> str | None:
    """The name whose progress is yet to be carried over to the subscription."""
    if catalogue.get(REGISTRATIONS, subscription.name):
        return None
    for name in subscription.former_names:
        if entry := catalogue.get(REGISTRATIONS, name):
            if entry.topic != subscription.topic.name:
                raise ConfigurationError(
                    f"{subscription.name!r} on {subscription.topic.name!r} cannot be renamed from {name!r}, whose "
                    f"topic is {entry.topic!r}. Progress belongs to one topic, so give it a name that is new"
                )
            return name
    return None


async def subscribe_after_renames(
    connection: Connection, worker: Worker, subscriptions: Sequence[Subscription]
) -> None:
    """Start the subscriptions. One whose old name still has workers starts later, when those have stopped."""
    ready = []
    if not subscriptions:
        return
    with suppress(NotFound):  # With no catalogue there is no old name either.
        await connection.catalogue.refresh()
    olds = [_checked_predecessor(connection.catalogue, each, subscriptions) for each in subscriptions]
    for subscription, old in zip(subscriptions, olds, strict=True):
        if old is None or await _carry_over(connection, subscription):
            ready.append(subscription)
        else:
            log.warning("%s starts when the workers of %s, its old name, have stopped", subscription.name, old)
            worker.spawn(partial(_subscribe_later, connection, worker, subscription), cancel=False)
    for subscription in ready:
        await _finish(connection, subscription)
    await worker.subscribe(ready)


def planned_renames(catalogue: Catalogue, old: str, new: str) -> dict[str, str]:
    """New names by old ones: of the subscription `old`, or else of all those of that app. Empty if there is neither."""
    entries = catalogue.all(REGISTRATIONS)
    own = {name: it for name, it in entries.items() if not it.topic.startswith(limits.INTERNAL_PREFIX)}
    if old in own:
        limits.check_name(new, "a subscription", 2 * limits.NAME_LENGTH + 1)
        names = {old: new if "." in new else f"{own[old].app}.{new}"}
    elif old in entries:
        raise ConfigurationError(f"{old!r} belongs to a command, workflow or schedule, and has that one's name")
    else:
        limits.check_name(new, "an app")
        names = {name: new + name.removeprefix(old) for name, it in own.items() if it.app == old}
    for before, after in names.items():
        if after in entries and catalogue.get(RENAMES, before) != after:
            raise ConfigurationError(f"cannot rename {before!r}: there is a subscription {after!r} already")
    return names if old in own else names | _planned_schedules(catalogue, old, new)


def _planned_schedules(catalogue: Catalogue, old: str, new: str) -> dict[str, str]:
    """Those of the app `old`, and those that were renamed to it, which may have yet to start under its name."""
    names = {}
    for name, entry in catalogue.all(REGISTRATIONS).items():
        own = name.removeprefix(entry.app)
        if _is_schedule(catalogue, name) and old + own in (name, catalogue.get(RENAMES, name)):
            names[name] = new + own
    return names


def _is_schedule(catalogue: Catalogue, name: str) -> bool:
    entry = catalogue.get(REGISTRATIONS, name)
    return entry is not None and entry.topic.startswith(limits.TICKS_PREFIX)


async def rename_all(connection: Connection, names: Mapping[str, str], apps: tuple[str, str] | None) -> None:
    """`apps` are the old and the new name of the app, if that is what is renamed. Repeating it finishes the work."""
    admin = Admin(connection)

    async def refuse_if_running(name: str) -> None:
        if workers := await workers_of(connection, await admin.registered(name)):
            raise ConfigurationError(f"subscription {name!r} has workers; stop them first: {', '.join(workers)}")

    def pending(old: str, new: str) -> str | None:
        return None if connection.catalogue.get(REGISTRATIONS, new) else old

    for old in names:
        await refuse_if_running(old)
    if apps:
        await adopt_delays(connection, *apps)
    for old, new in names.items():
        if _is_schedule(connection.catalogue, old):
            # Its ticks stay in the old app's topic. Under the new name, it looks up the last run of the old one.
            await connection.catalogue.put(RENAMES, old, new)
            continue
        app = apps[1] if apps else _app_in(new, old, (await admin.registered(old)).registration.app)
        while not await _take_over(connection, new, app, partial(pending, old, new)):
            await refuse_if_running(old)
        await admin.delete_subscription(old)


def _app_in(new: str, old: str, old_app: str) -> str:
    """Both an app's name and a subscription's own may have dots, so what stays the same tells where they part."""
    if new.startswith(f"{old_app}."):
        return old_app
    return new.removesuffix(own) if new.endswith(own := old.removeprefix(old_app)) else new.rpartition(".")[0]


async def adopt_delays(connection: Connection, old_app: str, new_app: str | None = None) -> None:
    """Have this app, or `new_app`, release the delayed events that it published under its old name."""
    new_app = new_app or connection.source
    await connection.ensure(CATALOGUE)
    await connection.catalogue.refresh()
    names = list(connection.catalogue.names(DELAYERS))
    for topic, _, app in (name.partition("/") for name in names):
        if app == old_app and f"{topic}/{new_app}" not in names:
            await connection.catalogue.put(DELAYERS, f"{topic}/{new_app}", True)


def _checked_predecessor(catalogue: Catalogue, subscription: Subscription, all: Sequence[Subscription]) -> str | None:
    name, old = subscription.name, predecessor(catalogue, subscription)
    if old and any(other.name == old or (other is not subscription and old in other.former_names) for other in all):
        raise ConfigurationError(f"{name!r} cannot be renamed from {old!r}: another subscription here has that name")
    if not (old or subscription.new or catalogue.get(REGISTRATIONS, name)):
        successors = [it for it in catalogue.all(RENAMES).values() if name in earlier_names(catalogue, it)]
        if later := next((it for it in successors if catalogue.get(REGISTRATIONS, it)), None):
            raise ConfigurationError(
                f"subscription {name!r} has been renamed to {later!r}, and would handle its topic's history again. To "
                f"take the old name back, give it renamed_from={later!r}. If it is another subscription, give it "
                "new=True"
            )
    return old


async def _subscribe_later(connection: Connection, worker: Worker, subscription: Subscription) -> None:
    outage = Backoff(f"renaming a subscription to {subscription.name!r}")
    while not worker.stopping.is_set():
        try:
            if await _carry_over(connection, subscription):
                await _finish(connection, subscription)
                await worker.subscribe([subscription])
                return
        except EngineError as error:
            outage.note(error)
        with suppress(TimeoutError):
            await asyncio.wait_for(worker.stopping.wait(), _POLL)


async def _carry_over(connection: Connection, subscription: Subscription) -> bool:
    old_name = partial(predecessor, connection.catalogue, subscription)
    return await _take_over(connection, subscription.name, subscription.app, old_name)


async def _take_over(connection: Connection, name: str, app: str, old_name: Callable[[], str | None]) -> bool:
    """Returns False, and does nothing, while the old name has workers."""
    catalogue = connection.catalogue

    async def look() -> RegisteredSubscription | None:
        await catalogue.refresh()
        if (old := old_name()) and (entry := catalogue.get(REGISTRATIONS, old)):
            return await RegisteredSubscription.of(connection, old, entry)
        return None

    if (old := await look()) and await workers_of(connection, old):
        return False
    await connection.ensure(ELECTIONS)
    # No subscription's name starts so, and exclusive ones share this space of names.
    async with holding_all(connection, election_group(f"_rename.{name}"), ELECTIONS.name, 1):
        if (old := await look()) is None:
            return True
        if await workers_of(connection, old):
            return False
        entry = replace(old.registration, app=app)
        new = await RegisteredSubscription.of(connection, name, entry)
        entry.letters_from = (await connection.engine.locate(DEAD_LETTERS.name, "end"))[new.letter_store.partition]
        await _copy(connection, old, new)
        await catalogue.put(FIRST_NAMES, name, first_name_of(catalogue, old.registration.app, old.name))
        await catalogue.put(RENAMES, old.name, name)
        if catalogue.get(RENAMES, name):  # It takes an old name back.
            await catalogue.remove(RENAMES, name)
        await catalogue.put(REGISTRATIONS, name, entry)
        await catalogue.refresh()
    log.info("%s goes on from where %s stopped", name, old.name)
    return True


async def _copy(connection: Connection, old: RegisteredSubscription, new: RegisteredSubscription) -> None:
    engine, catalogue = connection.engine, connection.catalogue
    if await copy_letters(connection, old, new):
        await catalogue.put(REDRIVES, new.name, connection.clock.now())
    for replay in old.replays.entries().values():
        await catalogue.put(REPLAYS, f"{new.name}/{replay.epoch}", replay)
    if (paused := catalogue.get(PAUSES, old.name)) is not None:
        await catalogue.put(PAUSES, new.name, paused)
    partitions = len(await engine.locate(old.topic, "end"))
    progress = (await inspect_group(connection, old.name, old.topic)).progress
    async with holding_all(connection, new.name, new.topic, partitions) as (membership, claims):
        moved = {}
        for claim in claims:
            saved = old.checkpoint(claim.partition, progress.get(claim.partition))
            # Holds point to requests among the old name's letters. Those were copied, and will be found again.
            holds = tuple(replace(hold, tickets=()) for hold in saved.holds)
            moved[claim] = replace(saved, holds=holds, orders=new.letters_from, orders_mark=b"").progress()
        if await membership.save(moved):
            raise EngineError(f"lost the partitions of {new.name!r} while renaming {old.name!r} to it; start again")


@asynccontextmanager
async def holding_all(
    connection: Connection, group: str, topic: str, partitions: int
) -> AsyncIterator[tuple[Membership, list[Claim]]]:
    """Wait to be the owner of every partition."""
    membership, claims = await join_group(connection, group, topic), list[Claim]()
    try:
        while len(claims) < partitions:
            change = await membership.next_change()
            claims = [it for it in claims if it not in change.claims]
            if change.kind == "granted":
                claims += change.claims
            elif change.kind == "revoked":
                await membership.release(change.claims)
        yield membership, claims
    finally:
        await membership.close()


async def _finish(connection: Connection, subscription: Subscription) -> None:
    """Delete the old name. Any worker does it, in case the one that carried it over did not live to."""
    catalogue = connection.catalogue
    if subscription.new and subscription.name in catalogue.names(RENAMES):  # The name is another one's now.
        await catalogue.remove(RENAMES, subscription.name)
    for old in subscription.former_names:
        both = catalogue.get(REGISTRATIONS, old) and catalogue.get(REGISTRATIONS, subscription.name)
        if both and catalogue.get(RENAMES, old) == subscription.name:
            # Another may be quicker, or a worker of it may have come back.
            with suppress(NotFound, ConfigurationError), audit.unrecorded():
                await Admin(connection).delete_subscription(old)
