"""The reply to a start whose workflow id is in use, for runs in the store or in the archive."""

from perdure.shared.protocol.requests import ErrorCode, Reply, Request, Start
from perdure.shared.protocol.state import Run
from perdure.shared.protocol.value_types import FailureInfo

SCHEDULE_ID_PREFIX = "perdure:schedule:"  # here, since the client loads schedules lazily


def resolve_id_conflict(request: Request, run: Run) -> Reply:
    """Attaches `request` to `run`, or rejects it. A signal for an open run is not handled here."""
    is_other_type = isinstance(request, Start) and request.workflow.name != run.workflow.name
    if isinstance(request, Start) and request.if_exists == "attach" and not is_other_type:
        if request.signal is None and request.update is None:
            return Reply(request.request_id, run.run_id)
        code, message = ErrorCode.CLOSED, f"workflow {run.workflow_id!r} has ended: {run.status}"
    else:
        code = ErrorCode.ALREADY_STARTED
        of_type = f" of type {run.workflow.name}" if is_other_type else ""
        message = f"the id {run.workflow_id!r} is taken by a workflow{of_type} that is {run.status}"
    return Reply(request.request_id, run.run_id, None, code, FailureInfo(code.value, message))
