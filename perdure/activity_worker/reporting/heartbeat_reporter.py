"""Reports the starts of attempts, and their throttled heartbeats, to the coordinators."""

import asyncio
import logging
from contextlib import suppress

from msgspec.structs import replace

from perdure.activity_worker.execution.attempt import Attempt, Stage
from perdure.activity_worker.reporting.sidecar import Sidecar
from perdure.shared.messaging.channel import MessageChannel
from perdure.shared.messaging.router import Router
from perdure.shared.payloads.payload_processor import PayloadProcessor
from perdure.shared.protocol.messages import AttemptProgress
from perdure.shared.protocol.value_types import ActivitySpec
from perdure.shared.runtime import find_running_loop

logger = logging.getLogger("perdure")

START_REPORT_DELAY_MS = 100  # An attempt that ends sooner sends its result and no start report.
SHORT_TIMEOUT_MS = 2_000
MAX_HEARTBEAT_INTERVAL_S = 0.5
HEARTBEATS_PER_TIMEOUT = 10


def is_start_urgent(spec: ActivitySpec) -> bool:
    """Whether a start report delayed by `START_REPORT_DELAY_MS` would skew a timeout or a rate."""
    return (
        (spec.timeout_ms is not None and spec.timeout_ms < SHORT_TIMEOUT_MS)
        or (spec.heartbeat_timeout_ms is not None and spec.heartbeat_timeout_ms < SHORT_TIMEOUT_MS)
        or spec.queue_timeout_ms is not None
        or (spec.limit is not None and spec.limit.rate is not None)
    )


class HeartbeatReporter:
    def __init__(
        self,
        channel: MessageChannel,
        router: Router,
        payload_processor: PayloadProcessor,
        sidecar: Sidecar | None,
    ) -> None:
        self._channel = channel
        self._router = router
        self._payload_processor = payload_processor
        self._sidecar = sidecar
        self._loop = asyncio.get_running_loop()
        self.unreported_starts: dict[Attempt, None] = {}  # in start order
        self.encoding_tasks: dict[Attempt, asyncio.Task[None]] = {}

    def record_start(self, attempt: Attempt) -> None:
        attempt.started_at_s = self._loop.time()
        if is_start_urgent(attempt.task.activity):
            self._send(attempt, AttemptProgress(attempt.task.task_token, 0))
        else:
            self.unreported_starts[attempt] = None

    def get_elapsed_ms(self, attempt: Attempt) -> int:
        started_at_s = attempt.started_at_s
        return 0 if started_at_s is None else int(1000 * (self._loop.time() - started_at_s))

    def report_slow_starts(self) -> None:
        for attempt in list(self.unreported_starts):
            if self.get_elapsed_ms(attempt) < START_REPORT_DELAY_MS:
                return
            del self.unreported_starts[attempt]
            self.resend_start(attempt)

    def resend_start(self, attempt: Attempt) -> None:
        if attempt.started_at_s is not None and attempt not in self.unreported_starts:
            report = AttemptProgress(attempt.task.task_token, self.get_elapsed_ms(attempt))
            self._router.send(report.task_token.workflow_id, report)

    def report_heartbeat(self, attempt: Attempt) -> None:
        """Thread-safe. Sends an interval's first heartbeat immediately, and its last at its end."""
        if attempt.stage is not Stage.RUNNING:
            return
        interval_s = MAX_HEARTBEAT_INTERVAL_S
        if (timeout_ms := attempt.task.activity.heartbeat_timeout_ms) is not None:
            interval_s = min(interval_s, timeout_ms / 1000 / HEARTBEATS_PER_TIMEOUT)
        loop = self._loop
        delay_s = attempt.heartbeat_sent_at_s + interval_s - loop.time()
        if delay_s <= 0:
            self._send(attempt, self._take_heartbeat(attempt))
        elif not attempt.has_heartbeat_timer:
            attempt.has_heartbeat_timer = True
            with suppress(RuntimeError):  # The event loop is closed.
                loop.call_soon_threadsafe(loop.call_later, delay_s, self._flush_heartbeat, attempt)

    def send_last_heartbeat(self, attempt: Attempt) -> None:
        """Bypasses the sidecar, so that the heartbeat precedes the worker's later messages."""
        if attempt.heartbeat_count:
            self._send_from_loop(attempt, self._take_heartbeat(attempt))

    def _flush_heartbeat(self, attempt: Attempt) -> None:
        attempt.has_heartbeat_timer = False
        is_pending = attempt.sent_heartbeat_count < attempt.heartbeat_count
        if is_pending and attempt.stage is Stage.RUNNING:
            self._send(attempt, self._take_heartbeat(attempt))

    def _take_heartbeat(self, attempt: Attempt) -> AttemptProgress:
        attempt.sent_heartbeat_count = attempt.heartbeat_count
        attempt.heartbeat_sent_at_s = self._loop.time()
        task_token, elapsed_ms = attempt.task.task_token, self.get_elapsed_ms(attempt)
        return AttemptProgress(task_token, elapsed_ms, True, attempt.details, attempt.progress)

    def _send(self, attempt: Attempt, report: AttemptProgress) -> None:
        """Thread-safe. Prefers the sidecar, because the event loop may be about to block."""
        if (sidecar := self._sidecar) is not None:
            if not self._needs_encoding(report) and sidecar.send(report):
                return
            sidecar.send(replace(report, details=None))
        if find_running_loop() is self._loop:
            self._send_from_loop(attempt, report)
            return
        with suppress(RuntimeError):  # The event loop is closed.
            self._loop.call_soon_threadsafe(self._send_from_loop, attempt, report)

    def _needs_encoding(self, report: AttemptProgress) -> bool:
        return report.details is not None and not self._payload_processor.is_passthrough

    def _send_from_loop(self, attempt: Attempt, report: AttemptProgress) -> None:
        workflow_id = report.task_token.workflow_id
        if not report.heartbeat:
            self._router.send(workflow_id, report)
            return
        if self._needs_encoding(report):
            if attempt not in self.encoding_tasks:
                coro = self._encode_and_send(attempt, report)
                self.encoding_tasks[attempt] = self._loop.create_task(coro)
            report = replace(report, details=None)
        # Unbuffered: after the event loop was blocked, it must arrive before the timeout fires.
        if (owner := self._router.get_owner(workflow_id)) is not None:
            self._channel.send_now(owner, [report])

    async def _encode_and_send(self, attempt: Attempt, report: AttemptProgress) -> None:
        workflow_id = report.task_token.workflow_id
        try:
            while True:
                encoded = await self._payload_processor.encode_payloads(report, workflow_id)
                self._router.send(workflow_id, encoded)
                if report.details is attempt.details:
                    return
                report = self._take_heartbeat(attempt)
        except Exception as error:
            logger.warning("sent a heartbeat without details, which failed to encode: %s", error)
        finally:
            del self.encoding_tasks[attempt]
