"""SWF's errors. Clients match some of these messages by pattern, so their wording is fixed."""

MODEL_NAMESPACE = "com.amazonaws.swf.base.model"
SERVICE_NAMESPACE = "com.amazon.coral.service"


class Fault(Exception):
    def __init__(self, code: str, message: str, status: int = 400) -> None:
        super().__init__(message)
        namespace = MODEL_NAMESPACE if code.endswith("Fault") else SERVICE_NAMESPACE
        self.body = {"__type": f"{namespace}#{code}", "message": message}
        self.status = status


class ValidationFault(Fault):
    def __init__(self, message: str) -> None:
        super().__init__("ValidationException", message)


class UnknownResourceFault(Fault):
    def __init__(self, label: str) -> None:
        super().__init__("UnknownResourceFault", f"Unknown {label}")


class UnknownExecutionFault(UnknownResourceFault):
    def __init__(self, workflow_id: str, run_id: str | None) -> None:
        run_label = f"execution: WorkflowExecution=[workflowId={workflow_id}, runId={run_id}]"
        super().__init__(run_label if run_id else f"execution, workflowId = {workflow_id}")
