"""The function that runs an app in this process until a signal stops it."""

import asyncio
import io
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from tidings._app import App
from tidings._base.model.selection import Selection
from tidings._base.runtime.open_files import make_room_for_files
from tidings._core.extensions.app_core import AppCore
from tidings._tools.cli.loader import load_app
from tidings._tools.cli.processes.garbage_collector import tune_collector
from tidings._tools.cli.processes.signals import on_signal, stop_at_once
from tidings._tools.cli.processes.telemetry_options import TelemetryOptions
from tidings._tools.cli.text import note

# After the drain, how long a thread or task that ignores its cancellation may keep the process alive.
_LINGER = 5.0


class StartListener:
    """A listener to the progress of an app's start. This one tells the person at the terminal."""

    def connected(self, app: App) -> None:
        note(f"{app.name}: using {AppCore.of(app).client().description}")

    def running(self, app: App, selection: Selection) -> None:
        core = AppCore.of(app)
        subscriptions, extensions = core.parts(selection)
        for subscription in subscriptions:
            output = f" -> {subscription.to.topic.name}" if subscription.to else ""
            note(f"  {subscription.name}: {subscription.topic.name} -> {subscription.handler_name}{output}")
        for extension in extensions:
            if extension.identity:
                kind, name = extension.identity
                note(f"  {name}: {extension.label or kind}")
        idle = not (subscriptions or core.describe(selection).stays_up_for)
        note(f"{app.name}: running{', with no subscriptions' if idle else ''}. Ctrl-C stops it.")

    def draining(self, app: App) -> None:
        note(f"{app.name}: stopping once the running handlers finish. Ctrl-C again stops it at once.")

    def signalled_again(self, number: int) -> None:
        stop_at_once(number)


def serve(
    target: str,
    url: str | None,
    telemetry: TelemetryOptions,
    selection: Selection,
    listener: StartListener | None = None,
) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # What handlers print shows at once, in a container's log too.
    make_room_for_files(0)  # Ahead of the imports and the connections.
    serve_app(load_app(target, url), telemetry, selection, listener)


def serve_app(
    app: App, telemetry: TelemetryOptions, selection: Selection, listener: StartListener | None = None
) -> None:
    AppCore.of(app).check(selection)
    telemetry.attach(app)
    tune_collector(app)
    with asyncio.Runner(loop_factory=_loop_factory()) as runner:
        status = 1
        try:
            with suppress(asyncio.CancelledError):
                runner.run(_run(app, selection, listener or StartListener()))
            status = 0
        finally:
            _exit_after(_LINGER, status)


async def _run(app: App, selection: Selection, listener: StartListener) -> None:
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task
    stopping = asyncio.Event()
    stop: Callable[[], object] = task.cancel  # There is no waiting for an engine that does not answer.
    on_signal(lambda: loop.is_closed() or loop.call_soon_threadsafe(lambda: stop()), listener.signalled_again)
    async with app:
        listener.connected(app)
        async with AppCore.of(app).running(selection):
            stop = stopping.set
            listener.running(app, selection)
            await stopping.wait()
            listener.draining(app)


def _loop_factory() -> Callable[[], asyncio.AbstractEventLoop]:
    if sys.platform == "win32":
        return asyncio.new_event_loop
    import uvloop

    return uvloop.new_event_loop


def _exit_after(delay: float, status: int) -> None:
    timer = threading.Timer(delay, os._exit, [status])
    timer.daemon = True
    timer.start()
