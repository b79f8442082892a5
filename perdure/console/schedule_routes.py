"""Routes that list, create and control schedules."""

from datetime import datetime
from typing import Annotated, Any, Literal
from urllib.parse import unquote

from fastapi import Depends, Path, Request
from msgspec import Struct
from pydantic import Field

from perdure.console.parameters import ClientDep, RequestModel, wait_while_connected
from perdure.console.responses import JsonRouter
from perdure.console.workflow_routes import reject_if_schedule
from perdure.shared.schedules.records import WORKFLOW_TYPE, ScheduleInfo

router = JsonRouter(prefix="/api/schedules", tags=["namespace"])


class SchedulesResponse(Struct):
    schedules: list[ScheduleInfo]


class TriggerResponse(Struct):
    id: str


class BackfillResponse(Struct):
    ids: list[str]


class ScheduleRequest(RequestModel):
    cron: str | None = None
    every: float | None = Field(None, description="Seconds")
    timezone: str | None = None
    start: datetime | None = None
    end: datetime | None = None
    overlap: Literal["skip", "queue", "replace", "allow"] | None = None
    missed: Literal["latest", "skip", "all"] | None = None
    grace: float | None = Field(None, description="Seconds")
    queue: str | None = None
    timeout: float | None = Field(None, description="Seconds")
    priority: int | None = None
    tags: list[str] | None = None


class CreateScheduleRequest(ScheduleRequest):
    name: str
    workflow: str
    args: list[Any] = Field([])
    paused: bool = False
    if_exists: Literal["fail", "update"] = "fail"


class UpdateScheduleRequest(ScheduleRequest):
    workflow: str | None = None
    args: list[Any] | None = Field(None, description="Replaces all arguments, as `workflow` does")


class BackfillRequest(RequestModel):
    first: datetime = Field(description="Without an offset, in the schedule's time zone")
    last: datetime


async def _decode_name(name: Annotated[str, Path(description="Percent-encoded")]) -> str:
    return unquote(name, errors="strict")


ScheduleName = Annotated[str, Depends(_decode_name)]


@router.get("", name="schedules")
async def list_schedules(request: Request, client: ClientDep) -> SchedulesResponse:
    async def read_schedules() -> SchedulesResponse:
        return SchedulesResponse([info async for info in client.schedules.list()])

    return await wait_while_connected(request, read_schedules())


@router.post("", name="create_schedule")
async def create_schedule(client: ClientDep, body: CreateScheduleRequest) -> None:
    """Requires either `cron` or `every`."""
    reject_if_schedule(body.workflow == WORKFLOW_TYPE)
    options = body.model_dump(exclude={"name", "workflow", "args"}, exclude_none=True)
    await client.schedules.create(body.name, body.workflow, *body.args, **options)


@router.patch("/{name}", name="update_schedule")
async def update_schedule(
    request: Request, client: ClientDep, name: ScheduleName, body: UpdateScheduleRequest
) -> None:
    """Changes only the fields that are sent. Null removes `start`, `end` or `timeout`."""
    reject_if_schedule(body.workflow == WORKFLOW_TYPE)
    options = body.model_dump(exclude={"workflow", "args"}, exclude_none=True)
    options = dict.fromkeys(body.model_fields_set & {"start", "end", "timeout"}) | options
    workflow = body.workflow
    if workflow is None and body.args == []:  # to the client, no arguments would mean no change
        workflow = (await client.schedules.describe(name)).schedule.workflow
    call = client.schedules.update(name, workflow, *(body.args or ()), **options)
    await wait_while_connected(request, call)


@router.post("/{name}/backfill", name="backfill_schedule")
async def backfill_schedule(
    request: Request, client: ClientDep, name: ScheduleName, body: BackfillRequest
) -> BackfillResponse:
    """Queues the firings from `first` to `last` inclusive, and returns their workflow ids."""
    call = client.schedules.backfill(name, body.first, body.last)
    return BackfillResponse(await wait_while_connected(request, call))


@router.post("/{name}/pause", name="pause_schedule")
async def pause_schedule(client: ClientDep, name: ScheduleName) -> None:
    await client.schedules.pause(name)


@router.post("/{name}/resume", name="resume_schedule")
async def resume_schedule(client: ClientDep, name: ScheduleName) -> None:
    await client.schedules.resume(name)


@router.post("/{name}/trigger", name="trigger_schedule")
async def trigger_schedule(client: ClientDep, name: ScheduleName) -> TriggerResponse:
    """Starts a run now."""
    return TriggerResponse(await client.schedules.trigger(name))


@router.delete("/{name}", name="delete_schedule")
async def delete_schedule(client: ClientDep, name: ScheduleName) -> None:
    """Runs that the schedule has started continue."""
    await client.schedules.delete(name)
