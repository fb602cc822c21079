"""`app.forward`: the handler that copies one topic's events to another."""

from collections.abc import Callable
from typing import Any

from tidings.extend import (
    AppCore,
    ConfigurationError,
    EventPredicate,
    Message,
    OutgoingRecord,
    Reject,
    SubscriptionOptions,
    Topic,
    decode_key,
    derived_id,
    event_record,
    handling,
    packing,
    sequence,
    tombstone_record,
)

_UNERASABLE = (
    "the copies of erasable events could never be erased there. Declare that topic with erasable=True, or give the "
    "forward a function that leaves the personal data out"
)


class Forwarder:
    """A subscription whose output is a copy of each event, and of each deletion."""

    def __init__(
        self,
        core: AppCore,
        source: Topic[Any],
        target: Topic[Any],
        transform: Callable[[Any], Any] | None,
        deletions: bool | None,
        options: SubscriptionOptions[Any],
    ) -> None:
        if source.name == target.name:
            raise ConfigurationError(f"forwarding {source.name!r} to itself would never end")
        entities, route = source.compacted and target.compacted, f"forwarding {source.name!r} to {target.name!r}"
        if deletions and not entities:
            raise ConfigurationError(f"{route}: deletions pass only between two entity topics")
        self._copies_in_clear = transform is None and not target.erasable
        if self._copies_in_clear and source.erasable:
            raise ConfigurationError(f"{route}: {_UNERASABLE}")
        filtered = options.get("subject") is not None or options.get("attributes") or options.get("where")
        if deletions is None and entities and filtered:
            raise ConfigurationError(
                f"{route}: an entity that stops passing the filter must be deleted there, and that shows readers the "
                "keys which the filter hides; choose deletions=True or deletions=False"
            )
        self._route: str = route
        self._hides: bool = bool(filtered) and entities and deletions is not False  # It deletes what it turns away.
        for other in (getattr(it.handler, "__self__", None) for it in core.subscriptions.values()):
            if isinstance(other, Forwarder) and other._route == route and (self._hides or other._hides):
                raise ConfigurationError(
                    f"{route} twice: one forward would delete the entities that only the other lets through. "
                    "Declare one, with a `where` that takes both kinds"
                )
        self._core = core
        self._source = source
        self._target = target
        self._transform = transform
        self._deletes = entities and deletions is not False
        self._passes: EventPredicate = lambda event, record: True
        self._subscription = core.subscribe(source, self.forward, options, to=target)
        if self._deletes:  # To delete the copy of an entity that a filter turns away, the handler must get it.
            self._passes = self._subscription.take_filters()

    async def forward(self, event: Any, message: Message) -> OutgoingRecord | None:
        origin = (*self._subscription.first_name, message.source, message.id)
        id = derived_id(*origin, message.reapply) if message.reapply else derived_id(*origin)
        record = handling.get()
        assert record
        if (event is None and self._source.compacted) or not self._passes(event, record):
            return self._tombstone(message.key, id, message) if self._deletes and message.key is not None else None
        copy = self._transform(event) if self._transform else event
        if self._deletes and not self._target.keys.same(key := decode_key(self._target.key_of(copy)), message.key):
            raise Reject(
                f"its copy has the key {key!r}, so deleting {message.key!r} would miss it; "
                "keep the key, or forward with deletions=False"
            )
        client = self._core.client()
        # Another app may have made either topic erasable.
        if self._copies_in_clear and packing.was_encrypted(record) and self._target.name not in client.packer.erasable:
            raise Reject(f"{self._route}: {_UNERASABLE}")
        now = client.clock.stamp()
        return event_record(self._target, copy, self._core.name, now, id, message.attributes, client.has_blobs)

    def _tombstone(self, key: str, id: str, cause: Message) -> OutgoingRecord:
        """Of the cause's attributes the tombstone has the version alone, by which readers tell a stale one."""
        record = tombstone_record(self._target, key, self._core.name, self._core.client().clock.stamp(), id)
        if version := sequence.version_of(cause.attributes):
            record.attributes |= version.attributes()
        return record
