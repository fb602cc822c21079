"""Setup: the checked options of a set of endpoints, and the objects that each client has for it."""

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Required, TypedDict

from tidings._http.webhooks.endpoints.addresses import networks
from tidings._http.webhooks.endpoints.owners import Deletions, OwnerRules, rules_by_topic, topics_with_deletions
from tidings._http.webhooks.endpoints.records import Storage
from tidings._http.webhooks.endpoints.registry import Registry
from tidings._http.webhooks.endpoints.reports import EndpointDisabled
from tidings._http.webhooks.endpoints.session import GuardedSession
from tidings._http.webhooks.endpoints.vault import VARIABLE, Vault
from tidings._http.webhooks.payloads import BodyFormat, Payloads
from tidings._http.webhooks.schedule import StandardRetry
from tidings._http.webhooks.target import TIMEOUT
from tidings.extend import (
    AppCore,
    Client,
    Component,
    ConfigurationError,
    Duration,
    Message,
    Retry,
    Secrets,
    SharedSecret,
    Topic,
    derived_id,
    limits,
    seconds,
)

# One attempt more than a Webhook's, so that a dead endpoint is disabled before any of its events is given up.
_RETRY = StandardRetry(attempts=11)


@dataclass(frozen=True)
class Policy:
    """The options that say when an endpoint is sent to."""

    retry: Retry
    concurrency: int
    disable_after: float

    def __post_init__(self) -> None:
        if not isinstance(self.retry, Retry):
            raise ConfigurationError(f"retry must be a Retry, such as Retry(attempts=3), not {self.retry!r}")
        if type(self.concurrency) is not int or not 1 <= self.concurrency <= limits.CONCURRENCY:
            raise ConfigurationError(f"concurrency must be 1 to {limits.CONCURRENCY}, not {self.concurrency!r}")


class EndpointsOptions(TypedDict, total=False):
    """The options of `Endpoints`.

    owner: required. The field or the function that says whose an event is, or EVERYONE; or one of those by topic.
    deletions: False, or False by topic, sends no tombstones. It is required where the key does not tell their owner.
    key: encrypts secrets and URLs; $TIDINGS_ENDPOINTS_KEY by default. Of several, the first encrypts.
    allow: addresses and networks that URLs may reach although they are not public.
    format, transform, timeout, retry, ordered: as for a `Webhook`.
    concurrency: the most requests to one endpoint at once.
    disable_after: how long an endpoint may fail with no success.
    stored_as: the full name that the set had, after its app is renamed.
    """

    owner: Required[OwnerRules]
    deletions: Deletions
    key: Secrets | None
    allow: Iterable[str]
    format: BodyFormat
    transform: Callable[[Any], object] | Callable[[Any, Message], object] | None
    timeout: Duration
    retry: Retry
    ordered: bool
    concurrency: int
    disable_after: Duration
    stored_as: str


class Setup:
    """The checked options of a set of endpoints."""

    def __init__(
        self, core: AppCore, topics: Topic[Any] | Iterable[Topic[Any]], name: str, options: EndpointsOptions
    ) -> None:
        if unknown := options.keys() - EndpointsOptions.__annotations__:
            raise ConfigurationError(f"there is no option {', '.join(sorted(unknown))}")
        listed = list(topics) if isinstance(topics, Iterable) else [topics]
        if not listed or not all(isinstance(topic, Topic) for topic in listed):
            raise ConfigurationError("it needs a Topic, or a list of them")
        self.core = core
        self.name = f"{core.name}.{limits.check_name(name, 'a set of endpoints')}"
        self.stored_as = options.get("stored_as", self.name)
        self.storage = Storage.of(self.stored_as)
        self.topics = {topic.name: topic for topic in listed}
        self.owners = rules_by_topic(listed, options.get("owner"))
        self.with_deletions = topics_with_deletions(listed, self.owners, options.get("deletions", True))
        self.disabled = Topic(f"{self.stored_as}.disabled", EndpointDisabled, key="id")
        self.payloads = Payloads(core.name, name, options.get("format", "json"), options.get("transform"))
        self.allowed = networks(options.get("allow", ()))
        self.timeout = seconds(options.get("timeout", TIMEOUT), "timeout")
        self.ordered = options.get("ordered", True)
        self.policy = Policy(
            options.get("retry", _RETRY),
            options.get("concurrency", 8),
            seconds(options.get("disable_after", timedelta(days=3)), "disable_after"),
        )
        # The environment is read on first use, since the tools that only read an app's declarations have no key.
        self.vault = None if options.get("key") is None else Vault(options["key"])

    def offer_of(self, topic: str) -> str:
        """The name under which the registry notes when the topic was first offered."""
        return f"{self.name}:{topic}"

    def on(self, client: Client) -> "Shared":
        return client.share(self._share)

    def _share(self, client: Client) -> "Shared":
        return Shared(self, client)


class Shared(Component):
    """What one client has for a set of endpoints."""

    def __init__(self, setup: Setup, client: Client) -> None:
        harness = setup.core.setup().harness
        throwaway = derived_id(harness) if harness and not SharedSecret.listed_in(VARIABLE) else None
        self.vault = setup.vault or Vault(throwaway)
        self.setup = setup
        self.client = client
        self.registry = Registry(client, setup.storage, map(setup.offer_of, setup.topics))
        self.changing = asyncio.Lock()  # Held from reading an endpoint to writing its changed parts.
        self.session = GuardedSession(client, setup.allowed)

    async def open(self) -> None:
        """Raises WrongKey if there are endpoints and it can open none, so that no set comes to need two keys."""
        await self.registry.open()
        endpoints = self.registry.state.by_id.values()
        if not any(self.vault.opens(it.id, it.identity.owner, it.address.sealed) for it in endpoints):
            for it in endpoints:
                self.vault.open(it.id, it.identity.owner, it.address.sealed)

    async def close(self) -> None:
        await self.session.close()
        await self.registry.close()
