"""The description of a run that workflow code and interceptors get."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from perdure.shared.protocol.attributes import decode_attributes
from perdure.shared.protocol.limits import ADVISED_HISTORY_EVENTS

ADVISED_HISTORY_BYTES = 32 * 1024 * 1024


@dataclass(frozen=True, slots=True)
class Info:
    workflow_id: str
    run_id: str
    type: str
    queue: str
    tags: tuple[str, ...]
    started: datetime
    parent_id: str | None
    continued_from: str | None  # the previous run's id
    history_length: int
    continue_as_new_advised: bool
    cancel_requested: bool
    attributes: dict[str, Any]


def build_info(execution: Any) -> Info:
    started, buffer = execution.started_event, execution.buffer
    return Info(
        execution.workflow_id,
        execution.run_id,
        started.workflow.name,
        started.workflow.queue,
        execution.tags,
        started.time,
        started.parent.workflow_id if started.parent else None,
        started.continued_execution_run_id,
        buffer.history_length,
        buffer.history_length >= ADVISED_HISTORY_EVENTS
        or buffer.history_bytes >= ADVISED_HISTORY_BYTES,
        execution.cancellation is not None,
        decode_attributes(execution.attributes),
    )
