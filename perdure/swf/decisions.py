"""Translates SWF's decisions to the engine's.

Only workflow and activity types are resolved here. The coordinator validates everything else.
"""

from perdure.shared.protocol import decisions as engine
from perdure.swf import conversions
from perdure.swf.context import Context
from perdure.swf.faults import UnknownExecutionFault, ValidationFault
from perdure.swf.model import Json, build_attributes_key


async def translate_decisions(
    context: Context, domain: str, workflow_id: str, decisions: list[Json]
) -> list[engine.AnyDecision]:
    translated = []
    for decision in decisions:
        decision_type = decision["decisionType"]
        fields = decision[build_attributes_key(decision_type, "Decision")]
        translated.append(await _translate_one(context, domain, workflow_id, decision_type, fields))
    return translated


async def _translate_one(
    context: Context, domain: str, workflow_id: str, decision_type: str, fields: Json
) -> engine.AnyDecision:
    decision: engine.AnyDecision
    input_, control, run_id = fields.get("input"), fields.get("control"), fields.get("runId")
    target_id = conversions.to_engine_id(domain, fields.get("workflowId", ""))
    match decision_type:
        case "ScheduleActivityTask":
            type_ = fields["activityType"]
            fields, error = await context.activity_types.apply_defaults(domain, type_, fields)
            activity = conversions.parse_activity_spec(type_, fields)
            decision = engine.ScheduleActivityTask(fields["activityId"], activity, input_, control)
        case "StartChildWorkflowExecution":
            type_ = fields["workflowType"]
            fields, error = await context.workflow_types.apply_defaults(domain, type_, fields)
            spec = conversions.parse_run_spec(domain, type_, fields)
            decision = engine.StartChildWorkflowExecution(
                target_id, spec, input_, control=control, rerun=True
            )
        case "ContinueAsNewWorkflowExecution":
            if (run := await context.reader.get_run(workflow_id)) is None:
                raise UnknownExecutionFault(conversions.to_swf_id(workflow_id), None)
            version = fields.get("workflowTypeVersion", run.workflow.version)
            type_ = {"name": run.workflow.name, "version": version}
            fields, error = await context.workflow_types.apply_defaults(domain, type_, fields)
            spec = conversions.parse_run_spec(domain, type_, fields)
            decision = engine.ContinueAsNewWorkflowExecution(spec, input_)
        case "ScheduleLambdaFunction":
            decision = engine.ScheduleLambdaFunction(fields["id"], fields["name"])
            return engine.RejectDecision(decision, "LAMBDA_SERVICE_NOT_AVAILABLE_IN_REGION")
        case "RequestCancelActivityTask":
            return engine.RequestCancelActivityTask(fields["activityId"])
        case "StartTimer":
            duration_ms = int(fields["startToFireTimeout"]) * 1000
            return engine.StartTimer(fields["timerId"], duration_ms, control)
        case "CancelTimer":
            return engine.CancelTimer(fields["timerId"])
        case "RecordMarker":
            return engine.RecordMarker(fields["markerName"], fields.get("details"))
        case "SignalExternalWorkflowExecution":
            return engine.SignalExternalWorkflowExecution(
                target_id, fields["signalName"], input_, run_id or None, control
            )
        case "RequestCancelExternalWorkflowExecution":
            return engine.RequestCancelExternalWorkflowExecution(target_id, run_id or None, control)
        case "CompleteWorkflowExecution":
            return engine.CompleteWorkflowExecution(fields.get("result"))
        case "FailWorkflowExecution":
            return engine.FailWorkflowExecution(conversions.parse_failure(fields))
        case "CancelWorkflowExecution":
            return engine.CancelWorkflowExecution(fields.get("details"))
        case _:
            message = f"The decision type {decision_type} is newer than this release of Perdure"
            raise ValidationFault(message)
    return engine.RejectDecision(decision, error.cause) if error else decision
