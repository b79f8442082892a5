"""The argument and result types of graph tasks. `qualified_names` pins their stored names."""

from dataclasses import dataclass, field
from typing import Any, Literal

from perdure.shared.protocol.limits import check_workflow_id

STATUSES = ("SUCCESS", "FAILED_CONTINUE", "FAILED_STOP")


@dataclass(frozen=True, slots=True)
class GraphTask:
    id: str
    metadata: dict[str, Any] = field(default_factory=dict)
    parents: dict[str, Any] = field(default_factory=dict)  # results by id; no container tasks


@dataclass(frozen=True, slots=True)
class TaskResult:
    """After `FAILED_CONTINUE` the task's children still run; `FAILED_STOP` ends the run."""

    status: Literal["SUCCESS", "FAILED_CONTINUE", "FAILED_STOP"] = "SUCCESS"
    message: str = ""
    data: Any = None
    sub_run: str | None = None  # a workflow id: the task is complete when that workflow closes

    def __post_init__(self) -> None:
        status = str(self.status).upper()
        if status not in STATUSES:
            expected = ", ".join(STATUSES)
            raise ValueError(f"a task's status is one of {expected}, not {self.status!r}")
        object.__setattr__(self, "status", status)
        if self.sub_run is not None:
            check_workflow_id(self.sub_run)
