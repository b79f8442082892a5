"""The base class of deciders, workers and SWF endpoints: discovery and member heartbeats."""

import asyncio
import logging
from abc import ABC, abstractmethod
from typing import Literal

from perdure.shared.messaging.channel import MessageChannel
from perdure.shared.messaging.router import Router
from perdure.shared.protocol import messages
from perdure.shared.protocol.builds import Announcement
from perdure.shared.protocol.value_types import TaskToken
from perdure.shared.runtime import Runtime
from perdure.shared.transport import Transport

logger = logging.getLogger("perdure")


class Member(ABC):
    def __init__(
        self,
        transport: Transport,
        runtime: Runtime,
        role: Literal["decider", "worker", "swf"],
        name: str,
        slots: int,
        routes: list[messages.RouteRegistration],
        announcement: Announcement | None = None,
    ) -> None:
        self.channel = MessageChannel(transport, role, runtime)
        self.router = Router(self.channel)
        self.runtime = runtime
        self.role = role
        self.name = name
        self.slots = slots
        self.routes = routes
        self.announcement = announcement
        self.build = announcement.key if announcement else ""
        self.state: Literal["serving", "draining", "gone"] = "serving"
        self.coordinator_last_seen_s: float | None = None  # by the event loop's clock
        self.isolated_nonce = 0
        self._sequence_number = 0
        self._is_announcing = False

    @abstractmethod
    def handle_message(self, sender: str, message: messages.AnyMessage) -> None: ...

    @abstractmethod
    def list_task_tokens(self) -> list[TaskToken]:
        """Returns the token of every task that this member has received and not yet finished."""

    @abstractmethod
    def resend_pending(self, resend_all: bool) -> None:
        """Resends overdue messages at each heartbeat, or all after a reconnect or a new owner."""

    async def start(self) -> None:
        await self.channel.open([messages.BROADCAST_TOPIC], self._on_envelope, self._on_reconnect)
        self.channel.send(messages.COORDINATORS_TOPIC, messages.DiscoveryRequest())
        self._announce_build()
        self._heartbeat_task = asyncio.create_task(self._run_heartbeat_loop())

    async def stop(self) -> None:
        self._heartbeat_task.cancel()
        self.state = "gone"
        self.channel.flush()
        self.send_heartbeat()
        await self.channel.close()

    def send_heartbeat(self) -> None:
        self._sequence_number += 1
        heartbeat = messages.MemberHeartbeat(
            self._sequence_number,
            self.role,
            self.name,
            self.slots,
            self.routes,
            self.list_task_tokens(),
            self.state,
            self.isolated_nonce,
            self.build,
            self.announcement if self._is_announcing else None,
        )
        self.channel.send(messages.COORDINATORS_TOPIC, heartbeat)

    def _announce_build(self) -> None:
        self._is_announcing = True
        self.send_heartbeat()
        self._is_announcing = False

    async def _run_heartbeat_loop(self) -> None:
        while True:
            await asyncio.sleep(self.runtime.timing.heartbeat_interval_s)
            self.send_heartbeat()
            self.resend_pending(resend_all=False)

    def _on_reconnect(self) -> None:
        self.channel.send(messages.COORDINATORS_TOPIC, messages.DiscoveryRequest())
        self._announce_build()
        self.resend_pending(resend_all=True)

    def _on_envelope(self, sender: str, batch: list[messages.AnyMessage]) -> None:
        for message in batch:
            try:
                if type(message) is messages.CoordinatorHeartbeat:
                    self.coordinator_last_seen_s = asyncio.get_running_loop().time()
                    if self.router.handle_heartbeat(sender, message):
                        self.send_heartbeat()
                        self.resend_pending(resend_all=True)
                elif type(message) is messages.DiscoveryRequest:
                    self._announce_build()
                else:
                    self.handle_message(sender, message)
            except Exception:
                logger.exception("failed to handle %s from %s", type(message).__name__, sender)
