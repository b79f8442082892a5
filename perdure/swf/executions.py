"""Operations on one workflow execution."""

from collections import Counter

from perdure.shared.protocol import state
from perdure.shared.protocol.events import DecisionTaskCompleted
from perdure.shared.protocol.requests import Cancel, Signal, Start, Terminate
from perdure.shared.protocol.value_types import OPEN_STATUSES, RunRef
from perdure.swf import conversions
from perdure.swf.context import Context
from perdure.swf.faults import UnknownExecutionFault
from perdure.swf.history import EventRange, read_history_page
from perdure.swf.model import Call, Json, Operation
from perdure.swf.paging import decode_page_token, encode_page_token
from perdure.swf.visibility import format_execution_info


class ExecutionHandlers:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.operations: dict[str, Operation] = {
            "StartWorkflowExecution": self._start_execution,
            "SignalWorkflowExecution": self._signal_execution,
            "RequestCancelWorkflowExecution": self._cancel_execution,
            "TerminateWorkflowExecution": self._terminate_execution,
            "DescribeWorkflowExecution": self._describe_execution,
            "GetWorkflowExecutionHistory": self._get_history,
        }

    async def _start_execution(self, call: Call) -> Json:
        domain, type_ = call["domain"], call["workflowType"]
        fields, error = await self._context.workflow_types.apply_defaults(domain, type_, call)
        if error:
            raise error.fault
        workflow_id, _ = _parse_execution(call)
        spec = conversions.parse_run_spec(domain, type_, fields)
        request = Start(call.id, workflow_id, spec, call.get("input"), if_exists="rerun")
        return {"runId": await self._send_request(call, request)}

    async def _signal_execution(self, call: Call) -> Json:
        workflow_id, run_id = _parse_execution(call)
        request = Signal(call.id, workflow_id, call["signalName"], call.get("input"), run_id)
        await self._send_request(call, request)
        return {}

    async def _cancel_execution(self, call: Call) -> Json:
        await self._send_request(call, Cancel(call.id, *_parse_execution(call)))
        return {}

    async def _terminate_execution(self, call: Call) -> Json:
        workflow_id, run_id = _parse_execution(call)
        reason, details = call.get("reason"), call.get("details")
        child_policy = conversions.POLICIES.get(call.get("childPolicy", ""))
        request = Terminate(call.id, workflow_id, reason, details, child_policy, run_id)
        await self._send_request(call, request)
        return {}

    async def _send_request(
        self, call: Call, request: Start | Signal | Cancel | Terminate
    ) -> str | None:
        """Returns the id of the run that the request was applied to."""
        await self._context.domains.get(call["domain"])
        if not (reply := await self._context.send_request(request)):
            raise UnknownExecutionFault(call["workflowId"], call.get("runId"))
        return reply.run_id

    async def _get_history(self, call: Call) -> Json:
        run = await self._context.get_run(call["domain"], call["execution"])
        unread = decode_page_token(call, EventRange) or EventRange(1, run.last_event_id)
        run_ref = RunRef(run.workflow_id, run.run_id)
        events, rest = await read_history_page(self._context, run_ref, run.workflow, unread, call)
        return {"events": events} | ({"nextPageToken": encode_page_token(rest)} if rest else {})

    async def _describe_execution(self, call: Call) -> Json:
        run = await self._context.get_run(call["domain"], call["execution"])
        configuration = conversions.format_run_spec(run.workflow) | {
            "workflowType": None,
            "tagList": None,
        }
        response: Json = {
            "executionInfo": format_execution_info(run),
            "executionConfiguration": conversions.omit_none(configuration),
            "openCounts": await self._count_open_items(run),
        }
        if run.swf and run.swf.activity_scheduled_ms:
            response["latestActivityTaskTimestamp"] = run.swf.activity_scheduled_ms / 1000
        if run.swf and (event_id := run.swf.context_event_id):
            reader, processor = self._context.reader, self._context.session.payload_processor
            for event in await reader.get_events(run.workflow_id, run.run_id, event_id, event_id):
                assert isinstance(event, DecisionTaskCompleted)
                decoded = await processor.decode_payloads(event)
                response["latestExecutionContext"] = decoded.execution_context
        return response

    async def _count_open_items(self, run: state.Run) -> Json:
        counts: Counter[type] = Counter()
        if run.status in OPEN_STATUSES:
            latest_run, items = await self._context.reader.get_state(run.workflow_id)
            if latest_run and latest_run.run_id == run.run_id:
                counts.update(map(type, items))
        return {
            "openActivityTasks": counts[state.OpenActivity],
            "openDecisionTasks": counts[state.OpenDecision],
            "openTimers": counts[state.OpenTimer],
            "openChildWorkflowExecutions": counts[state.OpenChild],
            "openLambdaFunctions": 0,
        }


def _parse_execution(call: Call) -> tuple[str, str | None]:
    """Returns the engine's workflow id, and the run id if the call has one."""
    return conversions.to_engine_id(call["domain"], call["workflowId"]), call.get("runId") or None
