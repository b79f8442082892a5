"""Schedules an activity for workflow code, and converts its closing event to a result or error."""

import asyncio
import logging

from perdure.decider.replay.decision_buffer import DecisionBuffer
from perdure.decider.replay.payloads import report_failure_gaps
from perdure.decider.replay.pending_decisions import PendingDecision
from perdure.shared.errors import ActivityError
from perdure.shared.payloads.failures import build_activity_error
from perdure.shared.payloads.signature import Signature
from perdure.shared.protocol import events as e
from perdure.shared.protocol.decisions import RequestCancelActivityTask, ScheduleActivityTask
from perdure.shared.protocol.value_types import ActivitySpec

logger = logging.getLogger("perdure")

# Workflow code can pass an error's message to a step, so changing one could break replay.
_TIMEOUT_MESSAGES = {
    "START_TO_CLOSE": "an attempt ran past its timeout",
    "SCHEDULE_TO_START": "no worker took it within its queue_timeout",
    "SCHEDULE_TO_CLOSE": "it ran past its total_timeout",
    "HEARTBEAT": "no heartbeat came within its heartbeat_timeout",
}


async def run_activity(
    buffer: DecisionBuffer,
    spec: ActivitySpec,
    payload: str,
    signature: Signature,
    is_routed: bool = False,
) -> e.ActivityTaskCompleted:
    """`is_routed` means that the workflow has set the queue or the context of this call."""
    buffer.check_size(payload, f"the input of activity {spec.name}")
    activity_id = str(next(buffer.activity_ids))
    decision = ScheduleActivityTask(activity_id, spec, payload)
    pending = PendingDecision(decision, has_generated_id=True, records_variables=is_routed)
    buffer.add(pending, signature)
    try:
        await pending.wait_for_event()
    except asyncio.CancelledError:
        if pending.result_event is None:
            cancel = RequestCancelActivityTask(decision.activity_id)
            buffer.add(PendingDecision(cancel, cancelled_step=pending))
            # The caller's cleanup must not start while the attempt is still running.
            await pending.wait_ignoring_cancel()
        raise
    if type(event := pending.result_event) is e.ActivityTaskCompleted:
        return event
    if type(event) is e.ActivityTaskFailed:
        report_failure_gaps(buffer, spec.name, event.failure)
    raise build_activity_failure(spec.name, event)


def log_unraised_failure(pending: PendingDecision, event: e.Event) -> None:
    """Logs a final failure that no worker has, such as a timeout or the loss of the worker."""
    is_raised = type(event) is e.ActivityTaskFailed and event.failure.lineage
    if type(decision := pending.decision) is ScheduleActivityTask and not is_raised:
        error = build_activity_failure(decision.activity.name, event)
        logger.error("%s; it is not retried", error, exc_info=error)


def build_activity_failure(name: str, result_event: e.Event | None) -> BaseException:
    match result_event:
        case e.ActivityTaskFailed():
            return build_activity_error(name, result_event.failure)
        case e.ActivityTaskTimedOut():
            return ActivityError(name, "TimeoutError", _TIMEOUT_MESSAGES[result_event.timeout_type])
        case e.ScheduleActivityTaskFailed():
            return ActivityError(name, result_event.cause, "it could not be scheduled")
    return ActivityError(name, "CancelledError", "it was cancelled from outside the workflow")
