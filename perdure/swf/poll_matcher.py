"""Matches long polls with the tasks that coordinators dispatch.

Each waiting poll is a slot on its task list. A dispatched task is claimed for the oldest poll, and
the claim records the task's start. From then on any endpoint accepts its token. The task is
dispatched again only if this process reports that no poller received it. If this process dies
instead, a poller may have the task, so it ends by that poller's response or by its timeout.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from perdure.shared.messaging.member import Member
from perdure.shared.protocol import messages
from perdure.shared.protocol.messages import AttemptResult, ClaimGranted, ClaimRequest, TaskRejected
from perdure.shared.protocol.value_types import Route, TaskToken
from perdure.shared.runtime import Runtime
from perdure.shared.transport import Transport

type Task = messages.DecisionTask | messages.ActivityTask
type ClaimedTask = tuple[Task, ClaimGranted]

ACK_TIMEOUT_S = 5.0  # for a claim that is in flight when its poll expires, and for acks at shutdown


@dataclass(eq=False, slots=True)
class Poll:
    route: Route
    identity: str | None
    future: asyncio.Future[ClaimedTask | None]
    has_claim: bool = False


@dataclass(slots=True)
class HeldTask:
    task: Task
    poll: Poll
    pending_report: ClaimRequest | AttemptResult | None  # resent until it is acknowledged


class PollMatcher(Member):
    def __init__(self, transport: Transport, runtime: Runtime, name: str, timeout_s: float) -> None:
        super().__init__(transport, runtime, "swf", name, 0, [])
        self._poll_timeout_s = timeout_s
        self._poll_queues: dict[Route, deque[Poll]] = {}
        self._held_tasks: dict[int, HeldTask] = {}  # by nonce
        self._announced_slots: dict[Route, int] = {}
        self._changed_routes: dict[Route, None] = {}
        # Each of these frees a slot in the coordinator, which would dispatch to that slot again
        # unless a `SlotUpdate` first told it that the poll is gone.
        self._reports_after_update: list[ClaimRequest | TaskRejected] = []

    @asynccontextmanager
    async def poll_for_task(
        self, route: Route, identity: str | None
    ) -> AsyncIterator[ClaimedTask | None]:
        """Yields a started task, or None on timeout. If the block raises, the task is released."""
        poll = Poll(route, identity, asyncio.get_running_loop().create_future())
        is_delivered = False
        try:
            self._enqueue_poll(poll)
            await asyncio.wait([poll.future], timeout=self._poll_timeout_s)
            if poll.has_claim:
                await asyncio.wait([poll.future], timeout=ACK_TIMEOUT_S)
            yield poll.future.result() if poll.future.done() else None
            is_delivered = True
        finally:
            self._finish_poll(poll, is_delivered)

    def drain(self) -> None:
        """Ends every poll without a task, so that its client retries on another endpoint."""
        self.state = "draining"
        for polls in self._poll_queues.values():
            for poll in polls:
                poll.future.set_result(None)
        self._poll_queues.clear()
        self.send_heartbeat()

    async def stop(self) -> None:
        """Waits until reports are stored, or an undelivered task would wait for its timeout."""
        deadline_s = asyncio.get_running_loop().time() + ACK_TIMEOUT_S
        while self._held_tasks and asyncio.get_running_loop().time() < deadline_s:
            self.send_heartbeat()  # a coordinator replies to a heartbeat with its buffered acks
            await asyncio.sleep(0.05)
        await super().stop()

    def handle_message(self, sender: str, message: messages.AnyMessage) -> None:
        match message:
            case messages.DecisionTask(workflow=spec, queue=queue):
                self._claim_task(Route("decision", queue, "", domain=spec.domain), message)
            case messages.ActivityTask(activity=activity, domain=domain):
                self._claim_task(Route("activity", activity.queue, "", domain=domain), message)
            case ClaimGranted():
                self._handle_claim_granted(message)
            case messages.CancelAttempt(task_token=task_token):
                self._handle_claim_rejected(task_token)
            case messages.ResultAck(nonces=nonces):
                for nonce in nonces:
                    held_task = self._held_tasks.get(nonce)
                    if held_task and type(held_task.pending_report) is AttemptResult:
                        del self._held_tasks[nonce]

    def list_task_tokens(self) -> list[TaskToken]:
        return [held_task.task.task_token for held_task in self._held_tasks.values()]

    def resend_pending(self, resend_all: bool) -> None:
        for held_task in self._held_tasks.values():
            if held_task.pending_report:
                self._send_report(held_task.pending_report)

    def send_heartbeat(self) -> None:
        self._announced_slots = {}
        self.routes = self._register_routes(self._poll_queues)
        super().send_heartbeat()

    def _register_routes(self, routes: Iterable[Route]) -> list[messages.RouteRegistration]:
        """Records the slots of `routes` as announced, and updates the total."""
        slots = {route: len(self._poll_queues.get(route, ())) for route in routes}
        self._announced_slots |= slots
        self.slots = sum(map(len, self._poll_queues.values())) + len(self._held_tasks)
        return [messages.RouteRegistration(route, count) for route, count in slots.items()]

    def _schedule_update(self, route: Route) -> None:
        if not self._changed_routes:
            asyncio.get_running_loop().call_soon(self._send_update)
        self._changed_routes[route] = None

    def _send_update(self) -> None:
        routes, self._changed_routes = self._register_routes(self._changed_routes), {}
        self.channel.send(messages.COORDINATORS_TOPIC, messages.SlotUpdate(self.slots, routes))
        reports, self._reports_after_update = self._reports_after_update, []
        for report in reports:
            self._send_report(report)

    def _send_report(self, report: ClaimRequest | AttemptResult | TaskRejected) -> None:
        self.router.send(report.task_token.workflow_id, report)

    def _send_after_update(self, route: Route, report: ClaimRequest | TaskRejected) -> None:
        self._reports_after_update.append(report)
        self._schedule_update(route)

    def _enqueue_poll(self, poll: Poll) -> None:
        if self.state != "serving":
            poll.future.set_result(None)
            return
        polls = self._poll_queues.setdefault(poll.route, deque())
        polls.append(poll)
        # A poll that replaces an expired one reuses its slot, so idle pollers add no updates.
        if len(polls) > self._announced_slots.get(poll.route, 0):
            self._schedule_update(poll.route)

    def _dequeue_poll(self, poll: Poll) -> None:
        self._poll_queues[poll.route].remove(poll)
        if not self._poll_queues[poll.route]:
            del self._poll_queues[poll.route]

    def _claim_task(self, route: Route, task: Task) -> None:
        if task.task_token.nonce in self._held_tasks:
            return
        if route not in self._poll_queues:
            # Not resent: if it is lost, heartbeats without the token have the same effect.
            self._send_after_update(route, TaskRejected(task.task_token, at_capacity=False))
            return
        poll = self._poll_queues[route][0]
        self._dequeue_poll(poll)
        poll.has_claim = True
        claim = ClaimRequest(task.task_token, self.runtime.generate_nonce(), poll.identity or "")
        self._held_tasks[task.task_token.nonce] = HeldTask(task, poll, claim)
        self._send_after_update(route, claim)

    def _handle_claim_granted(self, grant: ClaimGranted) -> None:
        held_task = self._held_tasks.get(grant.task_token.nonce)
        if not held_task or type(held_task.pending_report) is not ClaimRequest:
            return
        if held_task.pending_report.claim_id == grant.claim_id:
            held_task.pending_report = None
            if held_task.poll.future.done():
                self._report_delivery(grant.task_token, is_delivered=False)
            else:
                held_task.poll.future.set_result((held_task.task, grant))

    def _handle_claim_rejected(self, task_token: TaskToken) -> None:
        """The task was cancelled, timed out or reassigned before the claim arrived."""
        held_task = self._held_tasks.get(task_token.nonce)
        if held_task and type(held_task.pending_report) is ClaimRequest:
            del self._held_tasks[task_token.nonce]
            held_task.poll.has_claim = False
            if not held_task.poll.future.done():
                self._enqueue_poll(held_task.poll)

    def _report_delivery(self, task_token: TaskToken, is_delivered: bool) -> None:
        report = AttemptResult(task_token, "deferred" if is_delivered else "cancelled", 0)
        self._held_tasks[task_token.nonce].pending_report = report
        self._send_report(report)

    def _finish_poll(self, poll: Poll, is_delivered: bool) -> None:
        if not poll.future.done():
            poll.future.cancel()
            if not poll.has_claim:
                self._dequeue_poll(poll)
        elif claimed_task := poll.future.result():
            self._report_delivery(claimed_task[0].task_token, is_delivered)
