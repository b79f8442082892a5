"""The RabbitMQ transport: one exchange per namespace, and one exclusive inbox queue per role.

No frame is persisted or acknowledged, because senders resend any that the broker loses. Publishing
has its own connection, because during an alarm the broker stops reading from publishers.
"""

import asyncio
import contextlib
import hashlib
import logging
import re
import secrets
import ssl
from collections import deque
from typing import Any
from urllib.parse import parse_qsl, unquote

from pika import ConnectionParameters, PlainCredentials
from pika.credentials import ExternalCredentials

from perdure.shared.config.urls import Address, parse_addresses, split_url
from perdure.shared.messaging.transports.amqp_connection import (
    AmqpConnection,
    NotFoundError,
    mute_library_logs,
)
from perdure.shared.messaging.transports.reconnecting import MAX_BUFFER_BYTES, ReconnectingTransport
from perdure.shared.transport import TransportError

logger = logging.getLogger("perdure")

SETTING = "PERDURE_AMQP_URL"
# The broker sends heartbeats at half this interval, and drops a client idle for two or three.
AMQP_HEARTBEAT_S = 4
# A timeout counts health checks instead of elapsed time, so a blocked event loop cannot cause one.
HEALTH_CHECK_INTERVAL_S = 1.0
MAX_IDLE_CHECKS = 6
HANDSHAKE_TIMEOUT_S = 3.0  # applies when the URL has another node to fall back on
DEAD_LETTER_ROUTING_KEY = "set.aside"  # cannot be a role's address, which has no dots
INBOX_ARGUMENTS: dict[str, Any] = {
    "x-queue-type": "classic",
    "x-message-ttl": 30_000,
    "x-max-length": 100_000,
    "x-max-length-bytes": MAX_BUFFER_BYTES,
}
DEAD_LETTER_ARGUMENTS: dict[str, Any] = {
    "x-queue-type": "classic",
    "x-max-length": 1_000,
    "x-max-length-bytes": 64 * 1024 * 1024,
}


def build_exchange_name(namespace: str) -> str:
    """AMQP restricts a name's characters and length, so a sanitized `namespace` gets a digest."""
    name = re.sub(r"[^A-Za-z0-9_-]", "_", namespace)[:64]
    if name != namespace:
        name += ":" + hashlib.sha256(namespace.encode()).hexdigest()[:32]
    return f"perdure.{name}"


class RabbitTransport(ReconnectingTransport):
    def __init__(self, url: str, namespace: str = "default") -> None:
        super().__init__()
        self._url = parts = split_url(SETTING, url)
        self._options = dict(parse_qsl(parts.query))
        addresses = parse_addresses(SETTING, parts, 5671 if parts.scheme == "amqps" else 5672)
        self._nodes = deque[Address](addresses)  # in the order of the next connection attempts
        self._exchange = build_exchange_name(namespace)
        self._connections: list[AmqpConnection] = []
        self._outbound: AmqpConnection | None = None
        self._connection_lost = asyncio.Event()

    def send(self, address: str, frame: bytes) -> None:
        if self._outbound is not None:
            self._outbound.publish(self._exchange, address, frame)

    def set_aside(self, frame: bytes) -> None:
        self.send(DEAD_LETTER_ROUTING_KEY, frame)

    async def _attempt_connection(self) -> None:
        """Tries each node once. The node that was used last is tried last."""
        errors = []
        for _ in range(len(self._nodes)):
            host, port = self._node = self._nodes[0]
            self._nodes.rotate(-1)
            self.peer_name = f"RabbitMQ at {host}:{port}"
            try:
                return await super()._attempt_connection()
            except TransportError as error:
                errors.append(str(error))
        raise TransportError("; ".join(errors))

    async def _connect(self) -> None:
        uses_tls = self._url.scheme == "amqps"
        tls = await asyncio.to_thread(_create_tls_context, self._options) if uses_tls else None
        outbound, inbound = self._connections = list(map(self._create_connection, ("out", "in")))
        with mute_library_logs.set(True):
            async with asyncio.timeout(HANDSHAKE_TIMEOUT_S if len(self._nodes) > 1 else None):
                await outbound.connect(tls)
            await inbound.connect(tls)
            channel, call, exchange = inbound.main_channel, inbound.call, self._exchange
            await call(channel.exchange_declare, exchange, "direct", durable=True)
            await self._declare_dead_letter_queue(inbound)
            # The name is new each time, as the broker may still hold the last connection's queue.
            inbox = f"{exchange}.{self._addresses[0]}.{secrets.token_hex(4)}"
            options = {"exclusive": True, "auto_delete": True, "arguments": INBOX_ARGUMENTS}
            await call(channel.queue_declare, inbox, **options)
            for address in self._addresses:
                await call(channel.queue_bind, inbox, exchange, address)
            self._outbound = outbound
            await inbound.start_consuming(inbox, self._deliver_frame)

    async def _declare_dead_letter_queue(self, connection: AmqpConnection) -> None:
        """Uses a separate channel, because the broker closes it if the declaration fails.

        The queue is on one node of a cluster, and is "not found" while that node is down. It is
        durable, so it returns with its binding when the node does.
        """
        name, channel = f"{self._exchange}.rejected", await connection.open_channel()
        try:
            options = {"durable": True, "arguments": DEAD_LETTER_ARGUMENTS}
            await connection.call(channel.queue_declare, name, **options)
            await connection.call(channel.queue_bind, name, self._exchange, DEAD_LETTER_ROUTING_KEY)
        except NotFoundError:
            logger.info("the node of queue %s is down; undecodable frames are dropped", name)

    def _create_connection(self, direction: str) -> AmqpConnection:
        url, is_external = self._url, self._options.get("auth", "").lower() == "external"
        login = PlainCredentials(unquote(url.username or "guest"), unquote(url.password or "guest"))
        parameters = ConnectionParameters(
            *self._node,
            virtual_host=unquote(url.path[1:]) or "/",
            credentials=ExternalCredentials() if is_external else login,
            heartbeat=AMQP_HEARTBEAT_S,
            client_properties={"connection_name": f"perdure {self._addresses[0]} {direction}"},
        )
        return AmqpConnection(parameters, self._connection_lost.set)

    async def _monitor_connection(self) -> None:
        outbound, inbound = self._connections
        was_blocked = False
        while True:
            self._connection_lost.clear()
            if failure := outbound.failure or inbound.failure:
                raise failure
            if outbound.is_blocked and not was_blocked:
                logger.warning("%s has a memory or disk alarm; dropping messages", self.peer_name)
            elif was_blocked and not outbound.is_blocked:
                self._notify_recovered()
            was_blocked = outbound.is_blocked
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(HEALTH_CHECK_INTERVAL_S):
                    await self._connection_lost.wait()
            for connection in self._connections:
                if connection.idle_check_count >= MAX_IDLE_CHECKS:
                    raise ConnectionError("heartbeat timeout")
                connection.idle_check_count += 1

    async def _close_gracefully(self) -> None:
        outbound, self._outbound = self._outbound, None
        if outbound is not None and not outbound.is_blocked:
            with mute_library_logs.set(True):
                for connection in self._connections:
                    await connection.close_gracefully()

    async def _abort_connection(self) -> None:
        self._outbound = None
        with mute_library_logs.set(True):
            for connection in self._connections:
                await connection.abort()
        self._connections = []


def _create_tls_context(options: dict[str, str]) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=options.get("cafile"), capath=options.get("capath"))
    if "certfile" in options:
        context.load_cert_chain(options["certfile"], options.get("keyfile"))
    return context
