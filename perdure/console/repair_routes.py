"""Routes that repair one run, or every run that matches a filter."""

from typing import Literal

from msgspec import Struct
from pydantic import Field

from perdure.console.parameters import ClientDep, HandleDep, RequestModel, RunFilters
from perdure.console.responses import JsonRouter
from perdure.console.workflow_routes import StartResponse
from perdure.starter.records import RepairResult

router = JsonRouter(prefix="/api", tags=["repairs"])


class RetryNowRequest(RequestModel):
    activity_id: str | None = None


class RetryRequest(RequestModel):
    force: bool = Field(False, description="Proceed even if a step may repeat or was compensated")


class ForkRequest(RetryRequest):
    event_id: int
    id: str | None = None


class PlanEntry(RequestModel):
    id: str
    run_id: str
    done: bool
    note: str


class BulkRepairRequest(RunFilters, RetryRequest):
    action: Literal["pause", "resume", "retry_now", "retry", "cancel", "terminate"]
    dry_run: bool = Field(description="Report what would be done, and change nothing")
    limit: int | None = Field(None, ge=1)
    plan: list[PlanEntry] | None = Field(None, description="A dry run's `repairs`, as the filter")


class BulkRepairResponse(Struct):
    repairs: list[RepairResult]


@router.post("/runs/{workflow_id}/pause", name="pause")
async def pause_run(handle: HandleDep) -> None:
    await handle.pause()


@router.post("/runs/{workflow_id}/resume", name="resume")
async def resume_run(handle: HandleDep) -> None:
    await handle.resume()


@router.post("/runs/{workflow_id}/retry-now", name="retry_now")
async def retry_now(handle: HandleDep, body: RetryNowRequest | None = None) -> None:
    """Skips the retry backoff of the run's activities, and of a stuck run's decision task."""
    await handle.retry_now(body.activity_id if body else None)


@router.post("/runs/{workflow_id}/retry", name="retry")
async def retry_run(handle: HandleDep, body: RetryRequest | None = None) -> StartResponse:
    """Starts a new run under the same id, from the step that failed."""
    new_handle = await handle.retry(force=body is not None and body.force)
    return StartResponse(new_handle.id, new_handle.run_id)


@router.post("/runs/{workflow_id}/fork", name="fork")
async def fork_run(handle: HandleDep, body: ForkRequest) -> StartResponse:
    """Starts a new workflow from a copy of this run's history up to `event_id`."""
    new_handle = await handle.fork(body.event_id, id=body.id, force=body.force)
    return StartResponse(new_handle.id, new_handle.run_id)


@router.post("/repairs", name="repair")
async def repair_runs(client: ClientDep, body: BulkRepairRequest) -> BulkRepairResponse:
    """Applies one action to every run that matches the filter, or to the runs of `plan`."""
    filters = body.to_client_filters()
    plan = None if body.plan is None else [RepairResult(**dict(entry)) for entry in body.plan]
    results = await client.repair(
        body.action, limit=body.limit, dry_run=body.dry_run, force=body.force, plan=plan, **filters
    )
    return BulkRepairResponse(results)
