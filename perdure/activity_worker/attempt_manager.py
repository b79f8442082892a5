"""Receives activity tasks, assigns them slots, and holds each result until it is committed.

An attempt passes through the values of `Stage` in order. It is prepared only if its payloads are
encoded or it is a suspected poison task, and claimed only if it is not idempotent. The common path
is `receive_task`, `_fill_slots`, `_start_attempt`, `_end_attempt`.
"""

import asyncio

from perdure.activity_worker.execution import process_pool, stopper
from perdure.activity_worker.execution.attempt import (
    Attempt,
    RegisteredActivity,
    Stage,
)
from perdure.activity_worker.execution.executor import AttemptExecutor
from perdure.activity_worker.execution.invocation import (
    AttemptOutcome,
    convert_exception,
    log_failure,
)
from perdure.activity_worker.reporting import result_reporter
from perdure.activity_worker.reporting.heartbeat_reporter import HeartbeatReporter
from perdure.activity_worker.reporting.sidecar import Sidecar
from perdure.activity_worker.reporting.stream_reporter import StreamReporter
from perdure.activity_worker.slots import SlotScheduler
from perdure.activity_worker.start_guard import StartGuard
from perdure.shared.hooks import observers
from perdure.shared.messaging.member import Member
from perdure.shared.payloads.payload_processor import PayloadProcessor
from perdure.shared.protocol import messages
from perdure.shared.protocol.messages import AttemptResult, TaskRejected
from perdure.shared.protocol.value_types import FailureInfo, TaskToken

CHECK_INTERVAL_S = 0.05
POLL_INTERVAL_S = 0.01
# `_fill_slots` then yields to the event loop, so a coordinator applies a fan-out's first results
# while the rest run.
MAX_FILL_DURATION_S = 0.004
MAX_ISOLATION_POLL_COUNT = 15


class AttemptManager:
    def __init__(
        self,
        member: Member,
        activities: dict[tuple[str, str], RegisteredActivity],
        scheduler: SlotScheduler,
        payload_processor: PayloadProcessor,
        subprocess_config: process_pool.SubprocessConfig,
        sidecar: Sidecar | None,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._member, self._router = member, member.router
        self._activities = activities
        self._scheduler = scheduler
        self._payload_processor = payload_processor
        self.attempts: dict[int, Attempt] = {}  # by nonce
        self.executor = AttemptExecutor(subprocess_config, self._record_start, self._end_attempt)
        self.guard = StartGuard(member.runtime.timing, lambda: self.resend_pending(resend_all=True))
        self.heartbeats = HeartbeatReporter(
            member.channel, member.router, payload_processor, sidecar
        )
        self.streams = StreamReporter(member.router, payload_processor, self._send_result)
        self.results = result_reporter.ResultReporter(member.router)
        self._isolation_lock = asyncio.Lock()
        self._resent_at_s = 0.0
        self._has_rejected_surplus = False
        self._is_fill_scheduled = False
        self._check_timer: asyncio.TimerHandle | None = None

    def is_idle(self) -> bool:
        return not (self.attempts or self.results.unacked)

    def list_tasks(self) -> list[asyncio.Task[None]]:
        return [*self.executor.tasks, *self.heartbeats.encoding_tasks.values()]

    def list_task_tokens(self) -> list[TaskToken]:
        task_tokens = [attempt.task.task_token for attempt in self.attempts.values()]
        return task_tokens + [result.task_token for result in self.results.unacked.values()]

    def resend_pending(self, resend_all: bool) -> None:
        if self._has_rejected_surplus and self._scheduler.running_count < self._member.slots:
            self._announce_capacity()
        now_s = self._loop.time()
        if (
            not resend_all
            and now_s - self._resent_at_s < self._member.runtime.timing.resend_interval_s / 2
        ):
            return
        self._resent_at_s = now_s
        self.results.resend_results(resend_all)
        self.streams.resend_batches(resend_all)
        for attempt in self.attempts.values():
            if attempt.stage is Stage.CLAIMING:
                self._send_claim(attempt)
            elif attempt.stage is Stage.RUNNING:
                self.heartbeats.resend_start(attempt)

    def close(self) -> None:
        self.results.flush()
        self.guard.close()
        self.streams.close()
        for task in self.list_tasks():
            task.cancel()
        if self._check_timer is not None:
            self._check_timer.cancel()
        self.executor.close()

    # Queueing

    def receive_task(self, task: messages.ActivityTask) -> None:
        nonce, spec, unacked = task.task_token.nonce, task.activity, self.results.unacked
        if nonce in self.attempts or nonce in unacked or self.guard.has_ended(nonce):
            return
        activity = self._activities.get((spec.name, spec.version))
        if activity is None and task.domain is not None:
            activity = self._activities.get((spec.name, ""))
        if self._member.state != "serving":
            self._router.send(task.task_token.workflow_id, TaskRejected(task.task_token))
        elif activity is None:
            message = f"worker {self._member.name} has no activity {spec.name}"
            failure = FailureInfo("LookupError", message)
            self._send_result(AttemptResult(task.task_token, "failed", 0, None, failure))
        else:
            self.attempts[nonce] = attempt = Attempt(task, activity)
            self._scheduler.add(attempt)
            self._schedule_fill()

    def _schedule_fill(self) -> None:
        if not self._is_fill_scheduled:
            self._is_fill_scheduled = True
            self._loop.call_soon(self._fill_slots, context=self.executor.context)

    def _fill_slots(self) -> None:
        scheduler, clock = self._scheduler, self._loop.time
        deadline_s = clock() + MAX_FILL_DURATION_S
        try:
            while (attempt := scheduler.take_next()) is not None:
                if self._payload_processor.is_passthrough and not attempt.task.suspected_poison:
                    self._claim_or_start(attempt)
                else:
                    attempt.stage = Stage.PREPARING
                    self.executor.spawn_task(self._prepare_attempt(attempt), attempt)
                if clock() > deadline_s:
                    break
        finally:
            self._is_fill_scheduled = False
        if attempt is not None:
            self._schedule_fill()
        elif scheduler.saturated_queues and scheduler.has_regained_capacity():
            self._announce_capacity()
        self._schedule_check()

    def _schedule_check(self) -> None:
        if self._check_timer is None and (
            self._scheduler.nonempty_queues or self.heartbeats.unreported_starts
        ):
            self._check_timer = self._loop.call_later(CHECK_INTERVAL_S, self._check_attempts)

    def _check_attempts(self) -> None:
        """Reports the starts of slow attempts, and rejects queued tasks that cannot start soon."""
        self._check_timer = None
        self.heartbeats.report_slow_starts()
        for attempt in self._scheduler.take_surplus():
            self._reject_task(attempt, at_capacity=True)
        self._schedule_fill()

    def reject_queued_tasks(self) -> None:
        for attempt in self._scheduler.take_all():
            self._reject_task(attempt, at_capacity=False)

    def _reject_task(self, attempt: Attempt, at_capacity: bool) -> None:
        task_token = attempt.task.task_token
        del self.attempts[task_token.nonce]
        self.guard.record_end(task_token.nonce)
        self._has_rejected_surplus |= at_capacity
        self._router.send(task_token.workflow_id, TaskRejected(task_token, at_capacity))

    def _announce_capacity(self) -> None:
        self._scheduler.prune_saturated_queues()
        if self._member.state == "serving":
            for coordinator in self._router.list_coordinators():
                self._member.channel.send(coordinator, messages.CapacityAvailable())

    # Starting

    async def _prepare_attempt(self, attempt: Attempt) -> None:
        try:
            attempt.task = await result_reporter.retry_while_unavailable(
                self._payload_processor.decode_payloads, attempt.task
            )
            if attempt.task.suspected_poison:
                await self._start_isolated(attempt)
                return
        except (Exception, asyncio.CancelledError) as error:
            if attempt.stage is Stage.PREPARING:
                self._end_attempt(attempt, convert_exception(attempt, error))
        else:
            attempt.interrupt = None
            self._claim_or_start(attempt)

    async def _start_isolated(self, attempt: Attempt) -> None:
        """Starts suspected poison tasks one at a time, naming each in the member heartbeat.

        If the worker crashes meanwhile, every coordinator attributes the crash to that task alone.
        """
        async with self._isolation_lock:
            try:
                self._member.isolated_nonce = attempt.task.task_token.nonce
                self._member.send_heartbeat()
                await asyncio.sleep(POLL_INTERVAL_S)  # The heartbeat must leave before a crash.
                attempt.interrupt = None
                self._claim_or_start(attempt)
                for _ in range(MAX_ISOLATION_POLL_COUNT):
                    if attempt.stage is not Stage.ENDED:
                        await asyncio.sleep(POLL_INTERVAL_S)
            finally:
                self._member.isolated_nonce = 0
                self._member.send_heartbeat()

    def _claim_or_start(self, attempt: Attempt) -> None:
        if attempt.task.activity.idempotent and attempt.activity.definition.spec.idempotent:
            self._start_attempt(attempt)
        else:
            attempt.stage = Stage.CLAIMING
            attempt.claim_id = self._member.runtime.generate_nonce()
            self._send_claim(attempt)

    def _send_claim(self, attempt: Attempt) -> None:
        request = messages.ClaimRequest(
            attempt.task.task_token, attempt.claim_id, self._member.name
        )
        self._router.send(request.task_token.workflow_id, request)

    def handle_claim(self, message: messages.ClaimGranted) -> None:
        attempt = self.attempts.get(message.task_token.nonce)
        if attempt and attempt.stage is Stage.CLAIMING and attempt.claim_id == message.claim_id:
            self._start_attempt(attempt)

    def _start_attempt(self, attempt: Attempt) -> None:
        if not self.guard.is_suspended():
            attempt.stage = Stage.RUNNING
            self.executor.submit(attempt)
        elif attempt.stage is not Stage.CLAIMING:  # A claim is resent, and granted if still valid.
            attempt.stage = Stage.ENDED
            self._scheduler.release(attempt)
            self._reject_task(attempt, at_capacity=True)

    def _record_start(self, attempt: Attempt) -> None:
        """Runs just before the activity function is called. Its timeouts count from here."""
        if attempt.stage is Stage.RUNNING:
            self.heartbeats.record_start(attempt)
            self._schedule_check()

    # Cancelling and ending

    def cancel_task(self, message: messages.CancelAttempt) -> None:
        task_token = message.task_token
        attempt = self.attempts.get(task_token.nonce)
        if attempt is None:
            result = self.results.unacked.get(task_token.nonce)
            self._send_result(result or AttemptResult(task_token, "cancelled", 0))
        elif message.reason == "unlisted":
            return
        elif attempt.stage is Stage.QUEUED:
            self._scheduler.remove(attempt)
            self._send_result(AttemptResult(task_token, "cancelled", 0))
        elif attempt.stage is Stage.CLAIMING:
            self._end_attempt(attempt, AttemptOutcome("cancelled"))
        else:
            self.executor.stop(attempt, stopper.TIMEOUTS[message.reason])

    def abandon_attempts(self) -> None:
        """Ends every attempt. A coordinator redispatches a task that it did not cancel itself."""
        self.reject_queued_tasks()
        for attempt in list(self.attempts.values()):
            if attempt.stage is Stage.CLAIMING:
                self._scheduler.release(attempt)
                self._reject_task(attempt, at_capacity=False)
            elif attempt.stage is not Stage.ENDED:
                self.heartbeats.send_last_heartbeat(attempt)
                attempt.is_abandoned = True
                self.executor.stop(attempt, stopper.TIMEOUTS["shutdown"])

    def _end_attempt(self, attempt: Attempt, outcome: AttemptOutcome) -> None:
        attempt.stage = Stage.ENDED
        attempt.interrupt = None
        if self._member.state == "gone":
            return
        if attempt.is_abandoned and outcome.status != "deferred" and attempt.may_have_ended_early():
            outcome = AttemptOutcome("cancelled")
        if attempt.unlogged_error is not None:
            log_failure(attempt, outcome)
        for observer in observers if outcome.status != "incompatible" else ():
            duration_s = self.heartbeats.get_elapsed_ms(attempt) / 1000
            observer.on_attempt_finished(attempt.task.activity.name, outcome.status, duration_s)
        self._scheduler.release(attempt)
        self.heartbeats.unreported_starts.pop(attempt, None)
        if self._scheduler.nonempty_queues or self._scheduler.saturated_queues:
            self._schedule_fill()
        task_token, elapsed_ms = attempt.task.task_token, self.heartbeats.get_elapsed_ms(attempt)
        payload = outcome.result if outcome.status == "completed" else attempt.details
        result = AttemptResult(task_token, outcome.status, elapsed_ms, payload, outcome.failure)
        result.completed_input = outcome.completed_input
        if outcome.gaps:
            result.build, result.gaps = (
                self._member.build,
                self._payload_processor.redact_gaps(outcome.gaps),
            )
        if outcome.status == "deferred" and attempt.task.domain is None:
            result.result_schema = attempt.activity.definition.signature.result_schema
        if self._payload_processor.is_passthrough:
            # The few subprocesses of a busy worker would otherwise cause a commit for each result.
            is_busy = attempt.activity.definition.process and self._scheduler.has_backlog(attempt)
            self._send_result(result, may_buffer=is_busy)
        else:
            self.executor.spawn_task(self._encode_and_send_result(result))

    async def _encode_and_send_result(self, result: AttemptResult) -> None:
        self._send_result(await result_reporter.encode_result(result, self._payload_processor))

    def _send_result(self, result: AttemptResult, may_buffer: bool = False) -> None:
        if self.streams.buffers and self.streams.withhold_result(result):
            return
        self.attempts.pop(result.task_token.nonce, None)
        self.guard.record_end(result.task_token.nonce)
        self.results.send(result, may_buffer)
