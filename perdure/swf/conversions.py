"""Converts values from SWF's JSON to the engine's types (`parse_`) and back (`format_`)."""

from perdure.shared.protocol import value_types as engine
from perdure.swf.model import Json

ID_PREFIX = "swf:"
UNLIMITED = "NONE"
MAX_REASON_LENGTH = 256
MAX_DETAILS_LENGTH = 32_768
# The stored type of a failure that an SWF client reports. Its `reason` is the failure's message.
SWF_FAILURE_TYPE = "SwfFailure"
NO_RETRIES = engine.RetryPolicy(attempts=1)

POLICIES: dict[str, engine.ClosePolicy] = {
    "TERMINATE": "terminate",
    "REQUEST_CANCEL": "cancel",
    "ABANDON": "abandon",
}
POLICY_NAMES = {policy: name for name, policy in POLICIES.items()}


def to_engine_id(domain: str, workflow_id: str) -> str:
    """A domain name cannot contain a colon, so ids from different domains never collide."""
    return f"{ID_PREFIX}{domain}:{workflow_id}"


def to_swf_id(engine_workflow_id: str) -> str:
    return engine_workflow_id.split(":", 2)[-1]


def parse_domain(engine_workflow_id: str) -> str | None:
    if not engine_workflow_id.startswith(ID_PREFIX):
        return None
    return engine_workflow_id.split(":", 2)[1]


def format_execution(run: engine.RunRef | engine.ParentRef) -> Json:
    return {"workflowId": to_swf_id(run.workflow_id), "runId": run.run_id}


def format_type(spec: engine.RunSpec | engine.ActivitySpec) -> Json:
    return {"name": spec.name, "version": spec.version}


def parse_duration_ms(seconds: str | None) -> int | None:
    return None if seconds is None or seconds == UNLIMITED else int(seconds) * 1000


def format_duration(duration_ms: int | None) -> str:
    return UNLIMITED if duration_ms is None else str(duration_ms // 1000)


def omit_none(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def parse_failure(fields: Json) -> engine.FailureInfo:
    reason, details = fields.get("reason", ""), fields.get("details")
    return engine.FailureInfo(SWF_FAILURE_TYPE, reason, details, retryable=False)


def format_failure(failure: engine.FailureInfo) -> Json:
    if failure.type == SWF_FAILURE_TYPE:
        return {"reason": failure.message or None, "details": failure.details}
    return {
        "reason": f"{failure.type}: {failure.message}"[:MAX_REASON_LENGTH],
        "details": failure.details or failure.traceback[-MAX_DETAILS_LENGTH:] or None,
    }


def format_run_spec(spec: engine.RunSpec) -> Json:
    return {
        "workflowType": format_type(spec),
        "taskList": {"name": spec.queue},
        "taskPriority": str(spec.priority) if spec.priority else None,
        "executionStartToCloseTimeout": format_duration(spec.timeout_ms),
        "taskStartToCloseTimeout": format_duration(spec.decision_timeout_ms),
        "childPolicy": POLICY_NAMES[spec.child_policy],
        "tagList": spec.tags or None,
        "lambdaRole": spec.lambda_role,
    }


def parse_run_spec(domain: str, workflow_type: Json, fields: Json) -> engine.RunSpec:
    return engine.RunSpec(
        workflow_type["name"],
        workflow_type["version"],
        fields.get("taskList", {}).get("name", ""),
        timeout_ms=parse_duration_ms(fields.get("executionStartToCloseTimeout")),
        priority=int(fields.get("taskPriority", 0)),
        tags=tuple(fields.get("tagList", ())),
        domain=domain,
        decision_timeout_ms=parse_duration_ms(fields.get("taskStartToCloseTimeout")),
        child_policy=POLICIES[fields.get("childPolicy", "TERMINATE")],
        lambda_role=fields.get("lambdaRole"),
    )


def format_activity_spec(spec: engine.ActivitySpec) -> Json:
    return {
        "activityType": format_type(spec),
        "taskList": {"name": spec.queue},
        "taskPriority": str(spec.priority) if spec.priority else None,
        "startToCloseTimeout": format_duration(spec.timeout_ms),
        "scheduleToCloseTimeout": format_duration(spec.total_timeout_ms),
        "scheduleToStartTimeout": format_duration(spec.queue_timeout_ms),
        "heartbeatTimeout": format_duration(spec.heartbeat_timeout_ms),
    }


def parse_activity_spec(activity_type: Json, fields: Json) -> engine.ActivitySpec:
    return engine.ActivitySpec(
        activity_type["name"],
        activity_type["version"],
        fields.get("taskList", {}).get("name", ""),
        idempotent=False,  # SWF never starts a task twice, even on one of Perdure's workers
        retry=NO_RETRIES,
        timeout_ms=parse_duration_ms(fields.get("startToCloseTimeout")),
        total_timeout_ms=parse_duration_ms(fields.get("scheduleToCloseTimeout")),
        queue_timeout_ms=parse_duration_ms(fields.get("scheduleToStartTimeout")),
        heartbeat_timeout_ms=parse_duration_ms(fields.get("heartbeatTimeout")),
        priority=int(fields.get("taskPriority", 0)),
    )
