"""The worker as a member: it announces its routes, receives messages, drains and stops."""

import asyncio
import copy
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress

from perdure.activity_worker.attempt_manager import POLL_INTERVAL_S, AttemptManager
from perdure.activity_worker.execution import process_pool
from perdure.activity_worker.execution.attempt import (
    Attempt,
    RegisteredActivity,
    WorkerServices,
)
from perdure.activity_worker.reporting.sidecar import Sidecar
from perdure.activity_worker.result_checks import answer_check
from perdure.activity_worker.slots import SlotScheduler
from perdure.shared.builds.announcement import create_announcement
from perdure.shared.config.settings import Settings
from perdure.shared.definitions.app import App
from perdure.shared.interception import Chain
from perdure.shared.messaging.member import Member
from perdure.shared.payloads.payload_processor import PayloadProcessor
from perdure.shared.protocol import messages
from perdure.shared.protocol.builds import Announcement
from perdure.shared.protocol.requests import CheckResult
from perdure.shared.protocol.value_types import DEFAULT_QUEUE, Route, TaskToken
from perdure.shared.runtime import Runtime
from perdure.shared.transport import Transport

logger = logging.getLogger("perdure")

DEFAULT_SLOT_COUNT = 100
CLEANUP_TIMEOUT_S = 2.0


class Worker(Member):
    def __init__(
        self,
        app: App,
        transport: Transport,
        runtime: Runtime,
        *,
        name: str,
        queues: Sequence[str] = (DEFAULT_QUEUE,),
        concurrency: int | None = None,
        payload_processor: PayloadProcessor | None = None,
        sidecar: Settings | None = None,
        announcement: Announcement | None = None,
        services: WorkerServices | None = None,
    ) -> None:
        """`sidecar` holds the settings with which a sidecar process connects to the broker."""
        slot_count = DEFAULT_SLOT_COUNT if concurrency is None else concurrency
        if slot_count < 1:
            raise ValueError(f"concurrency must be at least 1, got {slot_count}")
        self._payload_processor = processor = payload_processor or PayloadProcessor()
        self._activities: dict[tuple[str, str], RegisteredActivity] = {}  # by name and version
        limits, services = {}, services or WorkerServices()
        config = process_pool.SubprocessConfig(app, processor.max_bytes, services.clients)
        for key, definition in app.activities.items():
            if definition.process and config.has_local_mock:  # A subprocess could not import it.
                definition = copy.copy(definition)
                definition.process = False
            interceptors = config.worker_interceptors if definition.process else app.interceptors
            chain = Chain(interceptors, "intercept_activity")
            activity = RegisteredActivity(
                definition, processor, self._report_heartbeat, chain, services, self._write_item
            )
            self._activities[key] = activity
            default = process_pool.DEFAULT_CONCURRENCY if definition.process else slot_count
            limits[activity] = definition.concurrency or default
        routes = [
            messages.RouteRegistration(
                Route("activity", queue, *key), limit if limit < slot_count else None
            )
            for queue in dict.fromkeys(queues)
            for key, limit in zip(self._activities, limits.values(), strict=True)
        ]
        super().__init__(
            transport,
            runtime,
            "worker",
            name,
            slot_count,
            routes,
            announcement or create_announcement(app),
        )
        self._subprocess_config = config
        self._sidecar_settings = sidecar
        self._sidecar: Sidecar | None = None
        self._scheduler = SlotScheduler(slot_count, limits)

    @property
    def running_count(self) -> int:
        return self._scheduler.running_count

    async def start(self) -> None:
        if (settings := self._sidecar_settings) is not None:
            interval_s = self.runtime.timing.heartbeat_interval_s
            self._sidecar = Sidecar(
                settings,
                self.channel.address,
                interval_s,
                lambda cancel: self._manager.cancel_task(cancel),
            )
        self._manager = AttemptManager(
            self,
            self._activities,
            self._scheduler,
            self._payload_processor,
            self._subprocess_config,
            self._sidecar,
        )
        try:
            await super().start()
        except BaseException:
            if self._sidecar is not None:
                self._sidecar.close()
            raise

    async def drain(self, timeout_s: float) -> None:
        """Stops accepting tasks. Attempts that still run after `timeout_s` are stopped."""
        self.state, manager = "draining", self._manager
        self.send_heartbeat()
        manager.reject_queued_tasks()
        if attempts := manager.attempts:
            logger.info("waiting up to %g s for %d activities", timeout_s, len(attempts))
        await _wait_until(manager.is_idle, timeout_s)
        if attempts:
            logger.warning("cancelling %d activities after %g s", len(attempts), timeout_s)
            manager.abandon_attempts()
            await _wait_until(manager.is_idle, CLEANUP_TIMEOUT_S)

    async def stop(self) -> None:
        manager, executor = self._manager, self._manager.executor
        try:
            self.state = "draining"
            manager.abandon_attempts()
            # The last heartbeat releases every task, so it must follow the end of their code.
            await _wait_until(lambda: not executor.stopper.stops, None)
            await _wait_until(lambda: not manager.list_tasks(), CLEANUP_TIMEOUT_S)
            await executor.processes.close_resources()
        finally:
            manager.close()
            if self._sidecar is not None:
                self._sidecar.close()
            await super().stop()

    def list_task_tokens(self) -> list[TaskToken]:
        return self._manager.list_task_tokens()

    def handle_message(self, sender: str, message: messages.AnyMessage) -> None:
        if type(message) is messages.ActivityTask:
            self._manager.receive_task(message)
        elif type(message) is messages.ResultAck:
            self._manager.results.handle_ack(message.nonces)
        elif type(message) is messages.StreamAck:
            self._manager.streams.handle_ack(message)
        elif type(message) is messages.ClaimGranted:
            self._manager.handle_claim(message)
        elif type(message) is messages.CancelAttempt:
            self._manager.cancel_task(message)
        elif type(message) is CheckResult and (spec := message.activity):
            signature = self._activities[spec.name, spec.version].definition.signature
            processor, channel = self._payload_processor, self.channel
            self._manager.executor.spawn_task(answer_check(message, signature, processor, channel))

    def _on_envelope(self, sender: str, batch: list[messages.AnyMessage]) -> None:
        if not self.channel.is_handling_direct_frame:  # other nodes reach it only by the broker
            self._manager.guard.record_message()
        super()._on_envelope(sender, batch)

    def resend_pending(self, resend_all: bool) -> None:
        if not resend_all:
            if self._sidecar is not None:
                self._sidecar.ping_or_restart()
            self._manager.executor.processes.close_idle_process()
        self._manager.resend_pending(resend_all)

    def _report_heartbeat(self, attempt: Attempt) -> None:
        self._manager.heartbeats.report_heartbeat(attempt)

    def _write_item(self, attempt: Attempt, name: str, payload: str, size_bytes: int) -> None:
        self._manager.streams.write_item(attempt, name, payload, size_bytes)


async def _wait_until(predicate: Callable[[], bool], timeout_s: float | None) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            while not predicate():
                await asyncio.sleep(POLL_INTERVAL_S)
