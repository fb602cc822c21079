"""BackgroundLoop: the event loop on which an app serves blocking calls, such as those of `app.sync`."""

import asyncio
import atexit
import os
import threading
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tidings._base.runtime.greenlets import has_greenlets
from tidings._base.runtime.loop_thread import LoopThread
from tidings._core.client.connection import Connection, Remainder
from tidings._core.client.connections import Connections

T = TypeVar("T")

# A way to make a call on its caller's thread. It gives the result and any work left for the loop, or None to decline.
Shortcut = Callable[[Connection], tuple[T, Remainder | None] | None]


@dataclass
class _Loop:
    """One process's thread, the app's connection there once it is open, and the calls under way."""

    thread: LoopThread = field(default_factory=lambda: LoopThread("tidings-sync"))
    connection: Connection | None = None
    calls: set[object] = field(default_factory=set)


class BackgroundLoop:
    """A thread with an event loop for each process. It is safe from any thread or greenlet, and across a fork.

    The first call in a process opens the app there, and it stays open until the process ends.
    """

    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        # By process id, since servers that fork in C run no fork hook. What a child inherits is kept and never
        # touched: closing a connection there would close it for the parent.
        self._locks: dict[int, threading.Lock] = {}
        self._loops: dict[int, _Loop] = {}

    def call(self, work: Callable[[], Coroutine[Any, Any, T]], *, connect: bool = True) -> T:
        """Run work, with the app open unless `connect` is False, and wait for its result."""
        _check_caller()
        return self._hand_over(work, connect)

    def use_connection(self, work: Callable[[Connection], Coroutine[Any, Any, T]], shortcut: Shortcut[T] | None) -> T:
        """Like `call`. While the connection is idle the shortcut is tried first, since waking a thread takes long."""
        _check_caller()
        if not (shortcut and (idle := self.idle_connection()) and (begun := shortcut(idle))):
            return self._hand_over(lambda: work(self._connections.current()))
        result, remainder = begun
        if remainder:
            self._hand_over(lambda: remainder(self._connections.current()))
        return result

    def idle_connection(self) -> Connection | None:
        """The connection, if it is open and its user would neither overtake a call nor hold up other greenlets."""
        loop = self._loops.get(os.getpid())
        return loop.connection if loop and not loop.calls and not has_greenlets() else None

    def close(self) -> None:
        """Disconnect. The next call connects again."""
        if loop := self._loops.pop(os.getpid(), None):
            atexit.unregister(self.close)
            if loop.connection:
                loop.thread.call(self._connections.exit())
            loop.thread.stop()

    def _hand_over(self, work: Callable[[], Coroutine[Any, Any, T]], connect: bool = True) -> T:
        async def run() -> T:
            if connect and not loop.connection:
                connection = await self._connections.enter()
                if loop.connection:  # Another thread's first call got there meanwhile.
                    await self._connections.exit()
                loop.connection = connection
            return await work()

        loop = self._loops.get(os.getpid()) or self._start()
        try:
            loop.calls.add(run)
            # The caller's context goes along, and with it the event that the caller may be handling.
            return loop.thread.call(run())
        finally:
            loop.calls.discard(run)

    def _start(self) -> _Loop:
        pid = os.getpid()
        with self._locks.setdefault(pid, threading.Lock()):
            if pid not in self._loops:
                self._loops[pid] = _Loop()
                atexit.register(self.close)
            return self._loops[pid]


def _check_caller() -> None:
    """A workflow's function runs on an event loop that refuses blocking calls, since each replay would repeat them."""
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        return
    if refuse := getattr(loop, "refuse_blocking_call", None):
        refuse()
