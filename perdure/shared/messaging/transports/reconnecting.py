"""The base class of network transports, with a supervisor task that reconnects indefinitely."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from perdure.shared.backoff import retry_with_backoff
from perdure.shared.protocol.limits import MAX_MESSAGE_BYTES
from perdure.shared.transport import FrameHandler, TransportError

logger = logging.getLogger("perdure")

CONNECT_TIMEOUT_S = 10.0
CLOSE_TIMEOUT_S = 2.0
MIN_RECONNECT_DELAY_S = 0.05
MAX_RECONNECT_DELAY_S = 1.0
# All fragments of the largest message are sent in one event loop iteration, so they must fit.
MAX_BUFFER_BYTES = MAX_MESSAGE_BYTES * 5 // 4


class ReconnectingTransport(ABC):
    peer_name: str  # for log and error messages, so it must not contain a password

    def __init__(self) -> None:
        self._supervisor: asyncio.Task[None] | None = None
        self._closed = False

    @abstractmethod
    async def _connect(self) -> None:
        """Returns when the transport is listening on `_addresses`."""

    @abstractmethod
    async def _monitor_connection(self) -> None:
        """Waits until the connection is lost, and then raises the cause."""

    @abstractmethod
    async def _close_gracefully(self) -> None:
        """Flushes the buffered frames and performs the closing handshake."""

    @abstractmethod
    async def _abort_connection(self) -> None:
        """Releases the connection, in any state, without waiting for the peer."""

    async def open(
        self, addresses: Sequence[str], receive: FrameHandler, reconnected: Callable[[], None]
    ) -> None:
        self._addresses = list(addresses)
        self._receive = receive
        self._reconnected = reconnected
        await self._attempt_connection()
        self._supervisor = asyncio.create_task(self._run_supervisor())

    async def close(self) -> None:
        supervisor, self._supervisor = self._supervisor, None
        if supervisor is None:
            return
        self._closed = True
        supervisor.cancel()
        try:
            await asyncio.wait([supervisor])
            async with asyncio.timeout(CLOSE_TIMEOUT_S):
                await self._close_gracefully()
        except Exception as error:
            logger.debug("unclean disconnect from %s: %s", self.peer_name, _format_error(error))
        finally:
            await self._abort_connection()

    def _deliver_frame(self, frame: bytes) -> None:
        if self._closed:
            return
        try:
            self._receive(frame)
        except Exception:
            logger.exception("failed to handle a frame of %d bytes", len(frame))

    async def _attempt_connection(self) -> None:
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT_S):
                await self._connect()
        except BaseException as error:
            await self._abort_connection()
            if not isinstance(error, Exception):
                raise
            raise TransportError(f"cannot reach {self.peer_name}: {_format_error(error)}") from None

    async def _run_supervisor(self) -> None:
        while True:
            try:
                await self._monitor_connection()
            except Exception as error:
                logger.warning("lost %s (%s); reconnecting", self.peer_name, _format_error(error))
            await self._abort_connection()
            await self._reconnect_with_backoff()
            self._notify_recovered()

    def _notify_recovered(self) -> None:
        logger.info("%s is available again", self.peer_name)
        asyncio.get_running_loop().call_soon(self._reconnected)

    async def _reconnect_with_backoff(self) -> None:
        last_message = ""

        def log_if_changed(error: TransportError) -> None:
            nonlocal last_message
            if str(error) != last_message:
                last_message = str(error)
                logger.warning("%s; retrying", last_message)

        await asyncio.sleep(MIN_RECONNECT_DELAY_S)
        await retry_with_backoff(
            self._attempt_connection,
            TransportError,
            initial_delay_s=2 * MIN_RECONNECT_DELAY_S,
            max_delay_s=MAX_RECONNECT_DELAY_S,
            on_retry=log_if_changed,
        )


def _format_error(error: Exception) -> str:
    return str(error) or ("timed out" if isinstance(error, TimeoutError) else repr(error))
