"""The in-process transport."""

import asyncio
import contextvars
from collections.abc import Callable, Sequence

from perdure.shared.transport import FrameHandler


class Hub:
    """An in-memory broker, which delivers frames between the roles on one event loop."""

    def __init__(self) -> None:
        self._listeners: dict[str, list[InMemoryTransport]] = {}

    def connect(self) -> InMemoryTransport:
        return InMemoryTransport(self._listeners)

    def has_listener(self, address: str) -> bool:
        return address in self._listeners


class InMemoryTransport:
    def __init__(self, listeners: dict[str, list[InMemoryTransport]]) -> None:
        self._listeners = listeners
        self._addresses: list[str] = []
        self._is_role = False  # and not a relay to another process, which only subscribes

    async def open(
        self, addresses: Sequence[str], receive: FrameHandler, reconnected: Callable[[], None]
    ) -> None:
        self._is_role = True
        self.subscribe(addresses, receive)

    def is_in_process(self, address: str) -> bool:
        listeners = self._listeners.get(address, ())
        return len(listeners) == 1 and listeners[0]._is_role

    def subscribe(self, addresses: Sequence[str], receive: FrameHandler) -> None:
        self._call_soon = asyncio.get_running_loop().call_soon
        self._receive = receive
        self._context = contextvars.copy_context()  # so that `receive` never sees a sender's
        self._addresses = list(dict.fromkeys(addresses))
        for address in self._addresses:
            self._listeners.setdefault(address, []).append(self)

    def send(self, address: str, frame: bytes) -> None:
        if self._addresses:
            for listener in self._listeners.get(address, ()):
                self._call_soon(listener._deliver_frame, frame, context=listener._context)

    def set_aside(self, frame: bytes) -> None:
        """Drops the frame, because a hub has no dead-letter queue."""

    async def close(self) -> None:
        self.unsubscribe_all()

    def unsubscribe_all(self) -> None:
        addresses, self._addresses = self._addresses, []
        for address in addresses:
            self._listeners[address].remove(self)
            if not self._listeners[address]:
                del self._listeners[address]

    def _deliver_frame(self, frame: bytes) -> None:
        if self._addresses:
            self._receive(frame)
