"""Finds the children whose ids belong to archived workflows. A coordinator reads only the store."""

import asyncio
from collections.abc import Awaitable, Callable
from itertools import batched

from perdure.decider.catalog import BUILT_IN_PREFIX
from perdure.decider.replay.history_loader import retry_storage
from perdure.shared.protocol.decisions import StartChildWorkflowExecution
from perdure.shared.protocol.messages import DecisionTask, DecisionTaskResult
from perdure.shared.protocol.state import Run
from perdure.shared.storage.object_storage import MAX_THREADS

type FindArchivedRun = Callable[[str], Awaitable[Run | None]]


def list_named_starts(
    task: DecisionTask, result: DecisionTaskResult
) -> list[StartChildWorkflowExecution]:
    """Omits generated ids, which contain the run's id. A schedule's client checks its backfills."""
    if task.workflow.name.startswith(BUILT_IN_PREFIX):
        return []
    return [
        decision
        for decision in result.decisions
        if type(decision) is StartChildWorkflowExecution
        and not (decision.rerun or task.run_id in decision.workflow_id)
    ]


async def mark_archived_ids(
    starts: list[StartChildWorkflowExecution], find_run: FindArchivedRun
) -> None:
    for batch in batched(starts, MAX_THREADS, strict=False):
        lookups = (retry_storage(find_run, start.workflow_id) for start in batch)
        for start, run in zip(batch, await asyncio.gather(*lookups), strict=True):
            start.is_id_archived = run is not None
