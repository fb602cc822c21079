"""The intake, which turns a topic's events into deliveries for their owners' endpoints."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import aclosing, suppress
from typing import Any

from tidings._http.webhooks.endpoints.owners import EVERYONE, Everyone, owner_of
from tidings._http.webhooks.endpoints.records import DELIVERY, Delivery
from tidings._http.webhooks.endpoints.registry import StoredEndpoint
from tidings._http.webhooks.endpoints.setup import Setup
from tidings.extend import (
    Batch,
    Client,
    EngineError,
    Message,
    NotFound,
    Record,
    Reject,
    Topic,
    Unavailable,
    UnreadableRecord,
    headline,
    limits,
    random_id,
    records_in_hand,
    redacted,
    subject_of_tombstone,
)

log = logging.getLogger("tidings.webhooks")

_MOST_PASSES = 10


class Intake:
    """The intake of one topic."""

    def __init__(self, setup: Setup, topic: Topic[Any]) -> None:
        self._setup = setup
        self._topic = topic

    async def take(self, events: list[Any], messages: list[Message]) -> None:
        """Sends each event to the webhook endpoints of its owner."""
        client = self._setup.core.client()
        try:
            await self._take(client, zip(events, records_in_hand(), messages, strict=True))
        except EngineError as error:
            raise Unavailable(str(error)) from None

    async def resend(self, client: Client, endpoint: StoredEndpoint, since: float | None) -> int:
        """Queue the endpoint's events from that time on, and return their number.

        A key's new event may be queued meanwhile, ahead of its old ones. So a further pass queues those again, and
        the newest still comes last.
        """
        name, queued = self._topic.name, 0
        try:
            starts = await (client.locate(name, "start") if since is None else client.locate_since(name, since))
        except NotFound:
            return 0
        wanted: set[int] | None = None
        for _ in range(_MOST_PASSES):
            ends, keys = await client.locate(name, "end"), set[int]()
            async with aclosing(client.scan(name, dict(enumerate(starts)), ends)) as batches:
                async for batch in batches:
                    found = await self._find(client, endpoint, batch, wanted)
                    await self._store(client, [(delivery, [endpoint]) for _, delivery in found])
                    keys.update(hash(key) for key, _ in found if key is not None)
                    queued += len(found)
            if not keys:
                break
            starts, wanted = ends, keys
        return queued

    async def _take(self, client: Client, arrivals: Iterable[tuple[object, Record, Message]]) -> None:
        state = await self._setup.on(client).registry.read()
        firsts: dict[str, list[int]] = {}
        deliveries = []
        for event, record, message in arrivals:
            owner = self._owner(event, record, message)
            candidates = list(state.by_id.values() if owner is EVERYONE else state.of_owner(owner))
            envelope = self._envelope(record, message) if candidates else {}
            takers = [
                it
                for it in candidates
                if it.enabled
                and it.wants(message.topic, envelope)
                and not await self._precedes(client, message, it, firsts)
            ]
            if takers:
                deliveries.append((await self._delivery(client, event, record, message), takers))
        await self._store(client, deliveries)

    async def _precedes(
        self, client: Client, message: Message, endpoint: StoredEndpoint, firsts: dict[str, list[int]]
    ) -> bool:
        """Whether the event was stored before the endpoint was added. Its own time is too early after an outbox."""
        if message.time.timestamp() >= endpoint.identity.created:
            return False
        if endpoint.id not in firsts:
            firsts[endpoint.id] = await client.locate(message.topic, endpoint.identity.created)
        return message.offset < firsts[endpoint.id][message.partition]

    async def _find(
        self, client: Client, endpoint: StoredEndpoint, batch: Batch, keys: set[int] | None
    ) -> list[tuple[bytes | None, bytes]]:
        """The keys and deliveries of the batch's events for that endpoint. `keys` has the hashes of those wanted."""
        topic, found = self._topic, []
        for stored in topic.interpret_batch(batch).records:
            if (keys is not None and hash(stored.key) not in keys) or (stored.value is None and not topic.compacted):
                continue
            record = await client.packer.unpack(topic.name, stored)
            if record is None or isinstance(record, UnreadableRecord):
                continue
            message = Message.of(record, topic.name, batch.partition)
            if not endpoint.wants(topic.name, self._envelope(record, message)):
                continue
            try:
                await client.contracts.learn(topic.name, topic.codec, record.value)
                event = None if record.value is None else topic.codec.decode(record.value)
                owner = self._owner(event, record, message)
            except EngineError:
                raise
            except Exception as error:  # It is a dead letter of the intake, and may be any owner's.
                reason = headline(redacted(error, record.value))
                log.debug("%s: a resend skips an event of %r: %s", self._setup.name, topic.name, reason)
                continue
            if owner in (EVERYONE, endpoint.identity.owner):
                with suppress(Reject):  # It is too large, and a dead letter of the intake.
                    found.append((record.key, await self._delivery(client, event, record, message)))
        return found

    def _owner(self, event: object, record: Record, message: Message) -> str | Everyone:
        if record.value is None and message.topic not in self._setup.with_deletions:
            return ""
        return owner_of(self._setup.owners[message.topic], event, message.key, record.value is None)

    def _envelope(self, record: Record, message: Message) -> dict[str, str]:
        envelope = record.attributes()
        if record.value is None and (subject := subject_of_tombstone(self._topic, message.key)):
            return {"subject": subject} | envelope
        return envelope

    async def _delivery(self, client: Client, event: object, record: Record, message: Message) -> bytes:
        content = await self._setup.payloads.content(self._topic, event, record, message)
        if content and len(content.content) > limits.EVENT_BYTES:
            raise Reject(f"its body would take {len(content.content)} bytes, and the limit is {limits.EVENT_BYTES}")
        if content and (packed := await client.packer.encrypt_like(message.topic, record, content.content)):
            return DELIVERY.encode(Delivery(message.topic, record.key, record.attributes(), (packed, content[1]), True))
        return DELIVERY.encode(Delivery(message.topic, record.key, record.attributes(), content))

    async def _store(self, client: Client, deliveries: Sequence[tuple[bytes, Sequence[StoredEndpoint]]]) -> None:
        # A repeat gets a key of its own, since compaction would otherwise move an event behind its successors.
        entries = ((f"{it.id}/{random_id()}".encode(), value) for value, takers in deliveries for it in takers)
        await client.write_many(self._setup.storage.deliveries, entries)
