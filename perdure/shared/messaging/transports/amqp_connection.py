"""One pika connection on an asyncio transport, with awaitable calls and non-blocking publishing.

pika implements the protocol, and leaves I/O to an adapter. Its own asyncio adapter polls the socket
before each write and makes one system call per AMQP frame, which adds a sixth to a message's delay.
"""

import asyncio
import contextvars
import logging
from collections.abc import Callable
from ssl import SSLContext
from typing import Any, cast, override

from pika import exceptions
from pika.channel import Channel
from pika.connection import Connection, ConnectionParameters

from perdure.shared.messaging.transports.reconnecting import MAX_BUFFER_BYTES
from perdure.shared.transport import FrameHandler

# pika logs several lines for each failure that `ReconnectingTransport` logs in one. Only callbacks
# that are created while this is set are muted, so an application's own connections keep their logs.
mute_library_logs = contextvars.ContextVar("perdure_amqp", default=False)
for _logger_name in "pika.callback", "pika.channel", "pika.connection", "pika.heartbeat":
    logging.getLogger(_logger_name).addFilter(lambda _: not mute_library_logs.get())


class AmqpConnection(Connection, asyncio.Protocol):
    def __init__(self, parameters: ConnectionParameters, on_lost: Callable[[], None]) -> None:
        super().__init__(parameters, None, self._fail, self._fail, False)
        self.is_blocked = False  # by a memory or disk alarm
        self.idle_check_count = 0  # health checks since bytes last arrived from the broker
        self.failure: Exception | None = None  # why the connection can no longer be used
        self._on_lost = on_lost
        self._loop = asyncio.get_running_loop()
        self._caller_context = contextvars.copy_context()
        self._socket: asyncio.Transport | None = None
        self._socket_closed = asyncio.Event()
        self._reply: asyncio.Future[Any] | None = None  # of the latest `call`
        self._message_frames: list[bytes] | None = None  # collected while `publish` runs
        self.add_on_connection_blocked_callback(lambda *_: setattr(self, "is_blocked", True))
        self.add_on_connection_unblocked_callback(lambda *_: setattr(self, "is_blocked", False))

    async def connect(self, tls: SSLContext | None) -> None:
        host, port = self.params.host, self.params.port
        await self._loop.create_connection(lambda: self, host, port, ssl=tls)
        await self.call(self.add_on_open_callback)
        self.main_channel = await self.open_channel()
        self.main_channel.add_on_close_callback(self._fail)

    async def open_channel(self) -> Channel:
        channel: Channel = await self.call(lambda callback: self.channel(None, callback))
        channel.add_on_close_callback(lambda _, error: self._fail_call(_convert_error(error)))
        return channel

    async def call(self, method: Callable[..., object], *args: Any, **options: Any) -> Any:
        """Calls a method of pika, and returns the argument of its `callback`. Not reentrant."""
        if self.failure is not None:
            raise self.failure
        reply = self._reply = self._loop.create_future()

        def set_reply(value: object) -> None:
            if not reply.done():
                reply.set_result(value)

        method(*args, **options, callback=set_reply)
        return await reply

    async def start_consuming(self, queue: str, on_message: FrameHandler) -> None:
        def deliver_message(_channel: Any, _method: Any, _properties: Any, body: bytes) -> None:
            self._caller_context.run(on_message, body)

        channel, cancel_error = self.main_channel, ConnectionError("the inbox queue was deleted")
        channel.add_on_cancel_callback(lambda _: self._fail(channel, cancel_error))
        await self.call(channel.basic_consume, queue, deliver_message, auto_ack=True)

    def publish(self, exchange: str, routing_key: str, body: bytes) -> None:
        """Drops the message if the connection is blocked or lost, or its buffer is full."""
        socket = self._socket
        if socket is None or socket.is_closing() or self.is_blocked or self.failure is not None:
            return
        if socket.get_write_buffer_size() <= MAX_BUFFER_BYTES:
            frames = self._message_frames = []
            try:
                self.main_channel.basic_publish(exchange, routing_key, body)
            finally:
                self._message_frames = None
            socket.writelines(frames)

    async def close_gracefully(self) -> None:
        """The broker confirms the channel's close only after routing the earlier messages."""
        self.close()
        await self._socket_closed.wait()

    async def abort(self) -> None:
        if self._socket is not None:
            self._socket.abort()
            await self._socket_closed.wait()

    def _fail(self, _source: object, error: Exception) -> None:
        self.failure = self.failure or _convert_error(error)
        self._fail_call(self.failure)
        self._on_lost()

    def _fail_call(self, error: Exception) -> None:
        if self._reply is not None and not self._reply.done():
            self._reply.set_exception(error)

    # asyncio's protocol interface

    @override
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._socket = cast(asyncio.Transport, transport)
        self._on_stream_connected()

    @override
    def data_received(self, data: bytes) -> None:
        self.idle_check_count = 0
        self._on_data_available(data)

    @override
    def connection_lost(self, exc: Exception | None) -> None:
        self._socket = None
        self._socket_closed.set()
        error = self._error or exc or ConnectionError("connection closed by peer")
        self._on_stream_terminated(error)

    # pika's adapter interface

    @override
    def _adapter_emit_data(self, data: bytes) -> None:
        if self._message_frames is not None:
            self._message_frames.append(data)
        elif self._socket is not None and not self._socket.is_closing():
            self._socket.write(data)

    @override
    def _adapter_connect_stream(self) -> None:
        """Never called, because `connect` opens the socket."""

    @override
    def _adapter_disconnect_stream(self) -> None:
        if self._socket is not None:
            self._socket.abort()

    @override
    def _adapter_call_later(self, delay: float, callback: Callable[[], Any]) -> object:
        return self._loop.call_later(delay, callback)

    @override
    def _adapter_remove_timeout(self, timeout_id: object) -> None:
        cast(asyncio.TimerHandle, timeout_id).cancel()

    @override
    def _adapter_add_callback_threadsafe(self, callback: Callable[..., Any]) -> None:
        self._loop.call_soon_threadsafe(callback)


class NotFoundError(ConnectionError):
    """The broker has no such exchange or queue, or the queue's node is down."""


def _convert_error(error: Exception) -> Exception:
    match error.__cause__ or error:  # a failed handshake's cause has the broker's own text
        case exceptions.FrameTooLargeError():
            return ConnectionError("the server's protocol is not AMQP 0-9-1")
        case exceptions.ChannelClosed(reply_code=404) as closed:
            return NotFoundError(closed.reply_text)
        case exceptions.ChannelClosed() | exceptions.ConnectionClosed() as closed:
            return ConnectionError(closed.reply_text)
    return error
