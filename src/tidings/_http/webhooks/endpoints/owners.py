"""The owners of events and endpoints."""

import re
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from typing import Any

from tidings.extend import (
    ConfigurationError,
    InvalidEvent,
    Key,
    Topic,
    applied,
    encode_key,
    field_of,
    json_names,
    signatures,
)

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)


class Everyone(Enum):
    """The type of `EVERYONE`, the owner of events that every endpoint may see."""

    EVERYONE = ()


EVERYONE = Everyone.EVERYONE  # The owner of events that every endpoint may see.

OwnerRule = str | Callable[[Any], Key | None] | Everyone
OwnerRules = OwnerRule | Mapping[Topic[Any], OwnerRule]
Deletions = bool | Mapping[Topic[Any], bool]


def owner_text(owner: object) -> str:
    """An owner as it is stored and compared, which is empty for nobody. Raises InvalidEvent."""
    try:
        text = (encode_key(owner) or b"").decode()
    except InvalidEvent:
        raise InvalidEvent("an owner is a string of up to 1,024 bytes, an integer, a UUID or an Enum") from None
    return text.lower() if _UUID.fullmatch(text) else text


def rules_by_topic(topics: Sequence[Topic[Any]], rules: OwnerRules | None) -> dict[str, OwnerRule]:
    given = {it.name: rule for it, rule in rules.items()} if isinstance(rules, Mapping) else None
    return {topic.name: _checked(topic, rules if given is None else given.get(topic.name)) for topic in topics}


def topics_with_deletions(topics: Sequence[Topic[Any]], rules: Mapping[str, OwnerRule], choice: Deletions) -> set[str]:
    """The names of those whose tombstones are sent. A tombstone has only its key by which to tell its owner."""
    given = {it.name: sent for it, sent in choice.items()} if isinstance(choice, Mapping) else {}
    sending = [it for it in topics if it.compacted and choice is not False and given.get(it.name, True)]
    for topic in sending:
        if rules[topic.name] not in (EVERYONE, topic.key):
            raise ConfigurationError(
                f"a deletion in {topic.name!r} has only its key, which is not its owner, so endpoints would keep the "
                "entities that are deleted. Mark those with a field instead, and give deletions=False, or "
                "deletions={topic: False} for this topic alone"
            )
    return {topic.name for topic in sending}


def owner_of(rule: OwnerRule, event: object, key: str | None, deleted: bool) -> str | Everyone:
    if rule is EVERYONE:
        return EVERYONE
    if deleted:
        return owner_text(key)
    return owner_text(field_of(event, rule) if isinstance(rule, str) else applied(rule, event))


def _checked(topic: Topic[Any], rule: Any) -> OwnerRule:
    if isinstance(rule, str) and rule:
        known, name = json_names(topic.type), rule.partition(".")[0]
        if known is not None and name not in known and not hasattr(topic.type, name):
            raise ConfigurationError(f"the events of {topic.name!r} have no field {name!r}, only {', '.join(known)}")
    elif rule is not EVERYONE and (not callable(rule) or signatures.is_async(rule)):
        raise ConfigurationError(
            f'say whose each event of {topic.name!r} is, with a field as in owner="customer" or a plain function of '
            "the event; or give owner=EVERYONE if every endpoint may see them all"
        )
    checked: OwnerRule = rule
    return checked
