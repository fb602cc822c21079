"""First names, from which the ids of what a handler publishes are derived, so that a rename does not change them.

A subscription has an entry only if it was renamed, or if it took a name that a renamed one still derives its ids from.
The entry is written before the registration, and is no part of it, since a worker of release 0.1 would drop it there.
It outlasts a deletion: a subscription that is made again publishes under the same ids, whether renamed or not.
"""

import itertools
from collections import Counter
from collections.abc import Sequence

from tidings._base.model.formats import Format
from tidings._base.model.subscription import FirstName, Subscription
from tidings._core.catalogue.catalogue import REGISTRATIONS, Catalogue, EntryKind

FIRST_NAMES = EntryKind("first name", Format("first name entry", 1, FirstName))  # By a subscription's present name.


def first_name_of(catalogue: Catalogue, app: str, name: str) -> FirstName:
    """That of the app's subscription with this full name."""
    return catalogue.get(FIRST_NAMES, name) or FirstName.of(app, name)


async def keep_first_names_apart(catalogue: Catalogue, starting: Sequence[Subscription]) -> None:
    """Give another first name to each that would share one, or an inbox would take their equal events for one."""
    if not (entries := catalogue.all(FIRST_NAMES)):
        return
    registered = set(catalogue.names(REGISTRATIONS))
    users = Counter(entries[name].full if name in entries else name for name in registered)
    for each in starting:
        if each.name in registered and each.name in entries:
            continue
        first = entries.get(each.name) or FirstName.of(each.app, each.name)
        if each.name in registered:
            users[first.full] -= 1
        if users[first.full]:  # No declared name has a slash.
            others = (FirstName.of(each.app, each.name + "/" * count) for count in itertools.count())
            first = next(it for it in others if not users[it.full])
            await catalogue.put(FIRST_NAMES, each.name, first)
            await catalogue.refresh()
        users[first.full] += 1
