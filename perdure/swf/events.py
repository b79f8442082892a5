"""Translates the engine's events to SWF's. The names match, so most fields only change case."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

from pydantic.alias_generators import to_camel

from perdure.shared.protocol import events as engine
from perdure.shared.protocol.value_types import ParentRef, RunSpec
from perdure.swf import conversions
from perdure.swf.conversions import POLICY_NAMES, format_duration
from perdure.swf.model import Json, build_attributes_key, get_shape

CHILD_EVENT_TYPES = (engine.ChildWorkflowExecutionStarted, engine.ChildClosedEvent)

_to_camel_cached = cache(to_camel)


def _format_initiator(prefix: str, initiator: ParentRef) -> Json:
    return {
        f"{prefix}WorkflowExecution": conversions.format_execution(initiator),
        f"{prefix}InitiatedEventId": initiator.initiated_event_id,
    }


_FIELD_FORMATTERS: dict[str, Callable[[Any], Json]] = {
    "id": lambda _: {},
    "workflow": conversions.format_run_spec,
    "activity": conversions.format_activity_spec,
    "failure": conversions.format_failure,
    "workflow_id": lambda workflow_id: {"workflowId": conversions.to_swf_id(workflow_id)},
    "execution": lambda run: {"workflowExecution": conversions.format_execution(run)},
    "parent": partial(_format_initiator, "parent"),
    "external": partial(_format_initiator, "external"),
    "child_policy": lambda policy: {"childPolicy": POLICY_NAMES[policy]},
    "start_to_fire_ms": lambda duration_ms: {"startToFireTimeout": format_duration(duration_ms)},
    "function_id": lambda function_id: {"id": function_id},
    "identity": lambda identity: {"identity": identity or None},
    "reason": lambda reason: {"reason": reason[: conversions.MAX_REASON_LENGTH]},
    "latest_cancel_requested_event_id": lambda id_: {"latestCancelRequestedEventId": id_ or None},
    "queue": lambda queue: {"taskList": {"name": queue}},
    "queue_timeout_ms": lambda duration_ms: dict.fromkeys(
        ("scheduleToStartTimeout", "taskListScheduleToStartTimeout"), format_duration(duration_ms)
    ),
}


def format_event(event: engine.AnyEvent, spec: RunSpec, children: Mapping[int, RunSpec]) -> Json:
    """`children` has the spec of each `StartChildWorkflowExecutionInitiated`, by event id."""
    event_type, fields = event.type, _derive_attributes(event, spec, children)
    for name in event.__struct_fields__:
        if (value := getattr(event, name)) is not None:
            formatter = _FIELD_FORMATTERS.get(name)
            fields.update(formatter(value) if formatter else {_to_camel_cached(name): value})
    key = build_attributes_key(event_type, "Event")
    member_names = get_shape("HistoryEvent").members[key].members
    return {
        "eventId": event.id,
        "eventTimestamp": event.time_ms / 1000,
        "eventType": event_type,
        key: {name: fields[name] for name in member_names if fields.get(name) is not None},
    }


def _derive_attributes(
    event: engine.AnyEvent, spec: RunSpec, children: Mapping[int, RunSpec]
) -> Json:
    """Returns the attributes that SWF's event has and the stored event omits."""
    match event:
        case engine.DecisionTaskScheduled():
            return conversions.format_run_spec(spec) | {
                "startToCloseTimeout": format_duration(spec.decision_timeout_ms),
                "scheduleToStartTimeout": conversions.UNLIMITED,
            }
        case engine.DecisionTaskTimedOut(started_event_id=started_event_id):
            return {"timeoutType": "START_TO_CLOSE" if started_event_id else "SCHEDULE_TO_START"}
        case engine.WorkflowExecutionStarted():
            return {"parentInitiatedEventId": 0}
        case engine.WorkflowExecutionSignaled() | engine.WorkflowExecutionCancelRequested():
            return {"externalInitiatedEventId": 0}
        case engine.WorkflowExecutionTimedOut() | engine.WorkflowExecutionTerminated():
            return {"timeoutType": "START_TO_CLOSE", "childPolicy": POLICY_NAMES[spec.child_policy]}
    if isinstance(event, CHILD_EVENT_TYPES):
        child_type = conversions.format_type(children[event.initiated_event_id])
        return {"timeoutType": "START_TO_CLOSE", "workflowType": child_type}
    return {}
