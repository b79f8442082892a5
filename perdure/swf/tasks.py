"""Operations that poll for tasks, and that report on a task by its token."""

from contextlib import suppress
from functools import partial
from typing import Literal

from msgspec import Struct
from msgspec.structs import asdict, replace

from perdure.shared.protocol.events import DecisionTaskStarted
from perdure.shared.protocol.messages import ActivityTask, DecisionTask
from perdure.shared.protocol.requests import Reply, ReportActivity, ReportDecision
from perdure.shared.protocol.state import Run
from perdure.shared.protocol.task_tokens import decode_token, decode_token_as, encode_token
from perdure.shared.protocol.value_types import OPEN_STATUSES, Route, RunRef, RunSpec, TaskToken
from perdure.swf import conversions
from perdure.swf.context import Context
from perdure.swf.decisions import translate_decisions
from perdure.swf.faults import UnknownExecutionFault, UnknownResourceFault, ValidationFault
from perdure.swf.history import EventRange, read_history_page
from perdure.swf.model import Call, Json, Operation
from perdure.swf.paging import decode_page_token, encode_page_token
from perdure.swf.poll_matcher import PollMatcher


class DecisionTaskToken(TaskToken, frozen=True):
    """Also decodes as a `TaskToken`. The event id identifies a closed task in a fault."""

    started_event_id: int = 0


class DecisionTaskCursor(Struct, frozen=True, array_like=True):
    """The content of a decision task's page token, so its field order is fixed."""

    task_token: TaskToken
    run_id: str
    started_event_id: int
    previous_started_event_id: int
    unread: EventRange


class TaskHandlers:
    def __init__(self, context: Context, matcher: PollMatcher) -> None:
        self._context = context
        self._matcher = matcher
        self.operations: dict[str, Operation] = {
            "PollForDecisionTask": self._poll_for_decision_task,
            "PollForActivityTask": self._poll_for_activity_task,
            "RespondDecisionTaskCompleted": self._report_decisions,
            "RespondActivityTaskCompleted": partial(self._report_activity, "completed"),
            "RespondActivityTaskFailed": partial(self._report_activity, "failed"),
            "RespondActivityTaskCanceled": partial(self._report_activity, "cancelled"),
            "RecordActivityTaskHeartbeat": partial(self._report_activity, "heartbeat"),
            "CountPendingDecisionTasks": partial(self._count_pending_tasks, "decision"),
            "CountPendingActivityTasks": partial(self._count_pending_tasks, "activity"),
        }

    async def _resolve_route(self, task_type: Literal["decision", "activity"], call: Call) -> Route:
        await self._context.domains.get(call["domain"])
        return Route(task_type, call["taskList"]["name"], "", domain=call["domain"])

    async def _poll_for_decision_task(self, call: Call) -> Json:
        route = await self._resolve_route("decision", call)
        if cursor := decode_page_token(call, DecisionTaskCursor):
            run_ref = RunRef(cursor.task_token.workflow_id, cursor.run_id)
            run = await self._context.get_run(call["domain"], conversions.format_execution(run_ref))
            return await self._read_decision_task(cursor, run.workflow, call)
        async with self._matcher.poll_for_task(route, call.get("identity")) as claimed_task:
            if claimed_task is None:
                return {"startedEventId": 0, "previousStartedEventId": 0}
            task, grant = claimed_task
            assert isinstance(task, DecisionTask)
            start_id, previous_id = grant.started_event_id, grant.previous_started_event_id
            first_id = previous_id if previous_id and call.get("startAtPreviousStartedEvent") else 1
            unread = EventRange(first_id, start_id)
            cursor = DecisionTaskCursor(task.task_token, task.run_id, start_id, previous_id, unread)
            return await self._read_decision_task(cursor, task.workflow, call)

    async def _read_decision_task(
        self, cursor: DecisionTaskCursor, spec: RunSpec, call: Call
    ) -> Json:
        run_ref = RunRef(cursor.task_token.workflow_id, cursor.run_id)
        events, rest = await read_history_page(self._context, run_ref, spec, cursor.unread, call)
        fields = asdict(cursor.task_token)
        task_token = DecisionTaskToken(**fields, started_event_id=cursor.started_event_id)
        response = {
            "taskToken": encode_token(task_token),
            "startedEventId": cursor.started_event_id,
            "previousStartedEventId": cursor.previous_started_event_id,
            "workflowExecution": conversions.format_execution(run_ref),
            "workflowType": conversions.format_type(spec),
            "events": events,
            "nextPageToken": encode_page_token(replace(cursor, unread=rest)) if rest else None,
        }
        return conversions.omit_none(response)

    async def _poll_for_activity_task(self, call: Call) -> Json:
        route = await self._resolve_route("activity", call)
        async with self._matcher.poll_for_task(route, call.get("identity")) as claimed_task:
            if claimed_task is None:
                return {"startedEventId": 0}
            task, grant = claimed_task
            assert isinstance(task, ActivityTask)
            task = await self._context.session.payload_processor.decode_payloads(task)
            run_ref = RunRef(task.task_token.workflow_id, task.run_id)
            response = {
                "taskToken": encode_token(task.task_token),
                "activityId": task.activity_id,
                "startedEventId": grant.started_event_id,
                "workflowExecution": conversions.format_execution(run_ref),
                "activityType": conversions.format_type(task.activity),
                "input": task.input,
            }
            return conversions.omit_none(response)

    async def _report_decisions(self, call: Call) -> Json:
        domain, task_token = _parse_task_token(call, is_activity=False)
        workflow_id, decisions = task_token.workflow_id, call.get("decisions", [])
        report = ReportDecision(
            call.id,
            workflow_id,
            task_token,
            await translate_decisions(self._context, domain, workflow_id, decisions),
            call.get("executionContext"),
            call.get("taskList", {}).get("name"),
            conversions.parse_duration_ms(call.get("taskListScheduleToStartTimeout")),
        )
        await self._send_report(report, call)
        return {}

    async def _report_activity(
        self, status: Literal["completed", "failed", "cancelled", "heartbeat"], call: Call
    ) -> Json:
        _, task_token = _parse_task_token(call, is_activity=True)
        report = ReportActivity(call.id, task_token.workflow_id, task_token, status)
        if status == "failed":
            report.failure = conversions.parse_failure(call)
        else:
            report.payload = call.get("result" if status == "completed" else "details")
        reply = await self._send_report(report, call)
        return {"cancelRequested": reply.cancel_requested} if status == "heartbeat" else {}

    async def _send_report(self, report: ReportActivity | ReportDecision, call: Call) -> Reply:
        if reply := await self._context.send_request(report):
            return reply
        run = await self._context.reader.get_run(report.workflow_id)
        if run and run.status in OPEN_STATUSES:
            raise UnknownResourceFault(await self._format_task(run, call))
        swf_id = conversions.to_swf_id(report.workflow_id)
        raise UnknownExecutionFault(swf_id, run.run_id if run else None)

    async def _format_task(self, run: Run, call: Call) -> str:
        task_token = decode_token_as(call["taskToken"], DecisionTaskToken)
        if task_token.task_key:
            return f"activity, scheduledEventId = {task_token.task_key}"
        if 0 < (event_id := task_token.started_event_id) <= run.last_event_id:
            reader = self._context.reader
            for event in await reader.get_events(run.workflow_id, run.run_id, event_id, event_id):
                if type(event) is DecisionTaskStarted:
                    return f"decision task, scheduledEventId = {event.scheduled_event_id}"
        return "decision task"

    async def _count_pending_tasks(
        self, task_type: Literal["decision", "activity"], call: Call
    ) -> Json:
        route = await self._resolve_route(task_type, call)
        responses = await self._context.session.rpc_client.request_status()
        backlogs = (backlog for response in responses for backlog in response.backlog)
        task_count = sum(backlog.waiting for backlog in backlogs if route.can_serve(backlog.route))
        return {"count": task_count, "truncated": False}


def _parse_task_token(call: Call, *, is_activity: bool) -> tuple[str, TaskToken]:
    """Returns the task's domain and its decoded token."""
    with suppress(ValueError):
        task_token = decode_token(call["taskToken"])
        domain = conversions.parse_domain(task_token.workflow_id)
        if domain is not None and bool(task_token.task_key) == is_activity:
            return domain, task_token
    raise ValidationFault("Invalid token")
