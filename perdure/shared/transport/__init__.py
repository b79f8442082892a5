"""The interface that every transport implements."""

from collections.abc import Callable, Sequence
from typing import Protocol

MAX_FRAME_BYTES = 4 * 1024 * 1024

type FrameHandler = Callable[[bytes], None]


class TransportError(Exception):
    """The first connection failed."""


class Transport(Protocol):
    """One role's connection, with best-effort delivery of frames to the current listeners.

    No frame needs to be durable or acknowledged: the store holds all work, and senders resend.
    Addresses are up to 100 characters of `[a-z0-9-]`.
    """

    async def open(
        self, addresses: Sequence[str], receive: FrameHandler, reconnected: Callable[[], None]
    ) -> None:
        """Listens on `addresses`, the first of which is unique to this role.

        Raises `TransportError` if the first connection fails. After that it reconnects
        indefinitely, and calls `reconnected` each time it is listening again.
        """

    def send(self, address: str, frame: bytes) -> None:
        """Sends to every listener on `address`, this one included, without blocking or raising.

        `receive` is never called from inside `send`. A frame that cannot be sent soon is dropped.
        """

    def set_aside(self, frame: bytes) -> None:
        """Dead-letters an undecodable frame for an operator to inspect, if the broker can."""

    async def close(self) -> None:
        """Flushes the buffered frames, with a short timeout, and disconnects."""
