"""The runs that share a stream: those that continue-as-new and `retry` link."""

from perdure.shared.protocol.state import Run
from perdure.shared.protocol.value_types import OPEN_STATUSES
from perdure.starter.storage.run_repository import RunRepository


async def find_first_run(runs: RunRepository, run: Run) -> Run:
    """Returns the earliest run that precedes `run` without a deleted run between them."""
    if _get_previous_run_id(run) is not None:
        runs_by_id = {other.run_id: other for other in await runs.list_runs(run.workflow_id)}
        while previous_run := runs_by_id.get(_get_previous_run_id(run) or ""):
            run = previous_run
    return run


async def find_next_run_id(runs: RunRepository, run: Run) -> str | None:
    if run.continued_as is not None or run.status in OPEN_STATUSES:
        return run.continued_as
    latest_run = await runs.find_run(run.workflow_id)
    if latest_run is not None and latest_run.run_id != run.run_id:
        for other in await runs.list_runs(run.workflow_id):
            if _get_previous_run_id(other) == run.run_id:
                return other.run_id
    return None


def _get_previous_run_id(run: Run) -> str | None:
    if (source := run.forked_from) is not None and source.workflow_id == run.workflow_id:
        return source.run_id
    return run.continued_from
