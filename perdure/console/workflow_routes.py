"""Routes that start runs and send them messages."""

import json
from collections.abc import Callable, Coroutine
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from msgspec import Struct
from pydantic import Field

from perdure.console.parameters import Body, TheClient, TheHandle, while_connected
from perdure.console.responses import Done, Json, Result, plain, returns
from perdure.graphs.graph import Graph
from perdure.shared.payloads.codec import numbers
from perdure.shared.payloads.payload_processor import GRAPH_WORKFLOW
from perdure.shared.schedules.records import ID_PREFIX, WORKFLOW
from perdure.starter.starts import StartOptions


class ExactRequest(Request):
    async def json(self) -> Any:
        return json.loads(await self.body(), parse_float=numbers.parse_float_literal)


class ExactRoute(APIRoute):
    """Keeps the digits of the numbers in a body, which may be meant for a `Decimal`."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_exactly(request: Request) -> Response:
            return await handle(ExactRequest(request.scope, request.receive))

        return handle_exactly


router = APIRouter(prefix="/api/runs", tags=["runs"], route_class=ExactRoute)


class Start(Body):
    workflow: str
    args: list[Any] = Field([])
    id: str | None = Field(None, description="An idempotency key; by default, a new one")
    if_exists: Literal["fail", "attach", "rerun"] = "fail"
    queue: str | None = None
    timeout: float | None = Field(None, description="Seconds")
    delay: float | None = Field(None, description="Seconds")
    priority: int | None = None
    tags: list[str] = Field([])
    signal: str | None = Field(None, description="Recorded with the start, or sent to the open run")
    signal_args: list[Any] = Field([])
    wait: bool = Field(False, description="Reply when the workflow ends, with its result")


class Message(Body):
    name: str
    args: list[Any] = Field([])


class Termination(Body):
    reason: str | None = None


class Started(Struct):
    id: str
    run_id: str | None
    result: Any = None


def _refuse_schedule(is_schedule: bool) -> None:
    """A schedule's run passes its arguments on already encoded, so they could name a class."""
    if is_schedule:
        raise ValueError(
            "a schedule's own run cannot be started or updated; use `perdure schedule`"
        )


@router.post("", responses=returns(Started))
async def start(request: Request, client: TheClient, body: Start) -> Json:
    """Replies once the start is stored."""
    options = StartOptions(**body.model_dump(exclude={"workflow", "args", "wait"}))  # type: ignore[typeddict-item]
    options["signal_args"] = body.signal_args  # a dump would round its numbers
    _refuse_schedule(body.workflow == WORKFLOW)
    if body.workflow != GRAPH_WORKFLOW:
        handle = await client.start(body.workflow, *body.args, **options)
    elif len(body.args) == 1:
        handle = await client.start(Graph.from_json(body.args[0]), **options)
    else:
        raise ValueError(f"{GRAPH_WORKFLOW} takes one argument, the graph")
    result = await while_connected(request, handle.result()) if body.wait else None
    return Json(Started(handle.id, handle.run_id, plain(result)))


@router.post("/{workflow_id}/signal", responses=returns(Done))
async def signal(handle: TheHandle, body: Message) -> Json:
    """Replies once the signal is stored."""
    await handle.signal(body.name, *body.args)
    return Json(Done())


@router.post("/{workflow_id}/query", responses=returns(Result))
async def query(request: Request, handle: TheHandle, body: Message) -> Json:
    answer = await while_connected(request, handle.query(body.name, *body.args))
    return Json(Result(plain(answer)))


@router.post("/{workflow_id}/update", responses=returns(Result))
async def update(request: Request, handle: TheHandle, body: Message) -> Json:
    """Replies with the handler's result."""
    _refuse_schedule(handle.id.startswith(ID_PREFIX))
    answer = await while_connected(request, handle.update(body.name, *body.args))
    return Json(Result(plain(answer)))


@router.post("/{workflow_id}/cancel", responses=returns(Done))
async def cancel(handle: TheHandle) -> Json:
    """Asks the workflow to clean up and stop."""
    await handle.cancel()
    return Json(Done())


@router.post("/{workflow_id}/terminate", responses=returns(Done))
async def terminate(handle: TheHandle, body: Termination | None = None) -> Json:
    """Ends the run at once, with no clean-up."""
    await handle.terminate(body.reason if body else None)
    return Json(Done())


@router.delete("/{workflow_id}", responses=returns(Done))
async def delete(handle: TheHandle) -> Json:
    """Removes a closed run for good, with the runs that it continued from."""
    await handle.delete()
    return Json(Done())
