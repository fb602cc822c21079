"""`tidings gateway`."""

import asyncio
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter, validators

from tidings._app import App
from tidings._core.extensions.app_core import AppCore
from tidings._tools.cli.failures import UsageError
from tidings._tools.cli.options import Url
from tidings._tools.cli.processes.garbage_collector import tune_collector
from tidings._tools.cli.processes.signals import on_signal
from tidings._tools.cli.processes.telemetry_options import LogFormat, TelemetryOptions
from tidings._tools.cli.text import note, say, warn_if_exposed
from tidings.engines.interface import WEDGED_AFTER

if TYPE_CHECKING:
    from tidings.gateway import Gateway

_TOKENS = "TIDINGS_GATEWAY_TOKENS"


def gateway(
    *,
    port: Annotated[int, Parameter(validator=validators.Number(gte=0, lte=65535))] = 8080,
    host: str = "127.0.0.1",
    public: bool = False,
    timeout: float = 30,
    events: str | None = None,
    balancer: list[str] | None = None,
    log_format: LogFormat = "text",
    metrics_port: Annotated[int | None, Parameter(validator=validators.Number(gte=0, lte=65535))] = None,
    metrics_host: str = "127.0.0.1",
    url: Url = None,
) -> None:
    """Pass HTTP requests to the services that expose routes.

    $TIDINGS_PROXY_SECRET is the secret shared with them. $TIDINGS_GATEWAY_TOKENS holds the callers' bearer tokens,
    with commas between them.

    Args:
        port: 8080 by default. 0 takes any that is free.
        host: The address to listen on, 127.0.0.1 by default.
        public: Ask for no token, and leave authentication to the services.
        timeout: The seconds that a service has to answer, 30 by default.
        events: A topic that gets an event for each call.
        balancer: The address or network of a load balancer whose X-Forwarded-For is believed. May be repeated.
        log_format: text by default.
        metrics_port: Serve /metrics, /healthz and /readyz on this port.
        metrics_host: The address for those, 127.0.0.1 by default.
    """
    from tidings.gateway import Gateway  # These need an extra, which `--help` should not. Their errors name it.
    from tidings.proxy import Proxy, calls_topic

    # isort: split
    from tidings._http.proxy.secret import Secret, shared_secrets

    shared_secrets(None)  # Refuses a missing one before the database is made.
    tokens = Secret.listed_in(_TOKENS)
    if public and tokens:
        raise UsageError(f"--public would let in callers without a token, though ${_TOKENS} is set; drop one of them")
    if not public and not tokens:
        raise UsageError(f"set ${_TOKENS} to the callers' tokens, or leave authentication to services with --public")
    edge = Gateway(app := App("gateway", url), port=port, host=host)
    calls = None if events is None else calls_topic(events)
    Proxy(edge, tokens=tokens or None, public=public, timeout=timeout, events=calls, balancers=balancer or ())
    telemetry = TelemetryOptions(log_format, metrics_port, metrics_host, WEDGED_AFTER)
    telemetry.prepare()
    telemetry.attach(app)
    tune_collector()
    with suppress(asyncio.CancelledError):
        if sys.platform == "win32":
            asyncio.run(_serve(app, edge, public))
        else:
            import uvloop

            uvloop.run(_serve(app, edge, public))


async def _serve(app: App, edge: "Gateway", public: bool) -> None:
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task
    on_signal(lambda: loop.is_closed() or loop.call_soon_threadsafe(task.cancel))
    async with app.running():
        note(f"gateway: using {AppCore.of(app).client().description}")
        say(f"Gateway: {edge.url}" + (" (it asks for no token)" if public else ""))
        warn_if_exposed(edge.host)
        sys.stdout.flush()
        await asyncio.Event().wait()
