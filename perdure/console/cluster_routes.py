"""Routes for the namespace: its workflow types, workers, builds and queues."""

from typing import Annotated, Any

import msgspec
from fastapi import Query, Request
from msgspec import Struct

from perdure.console.parameters import ClientDep, RunFilters, wait_while_connected
from perdure.console.responses import JsonRouter
from perdure.shared.protocol import keys
from perdure.starter.records import BuildInfo, QueueInfo, WorkerInfo

router = JsonRouter(prefix="/api", tags=["namespace"])


class WorkflowTypesResponse(Struct):
    """By workflow name: the JSON Schemas of its arguments, and those of its handlers' arguments."""

    workflows: dict[str, dict[str, Any]]


class WorkersResponse(Struct):
    workers: list[WorkerInfo]


class BuildsResponse(Struct):
    builds: list[BuildInfo]


class QueuesResponse(Struct):
    queues: list[QueueInfo]


@router.get("/workflows", name="workflow_types")
async def list_workflow_types(client: ClientDep) -> WorkflowTypesResponse:
    """Lists the workflow types that deciders have registered."""
    names = await client.workflow_types()
    catalog = await client.store.catalog(keys.WORKFLOW_TYPES_KEY)
    return WorkflowTypesResponse({name: msgspec.json.decode(catalog[name]) for name in names})


@router.get("/workers", name="workers")
async def list_workers(client: ClientDep) -> WorkersResponse:
    """Lists the live deciders and workers."""
    return WorkersResponse(await client.workers())


@router.get("/builds", name="builds")
async def list_builds(request: Request, client: ClientDep) -> BuildsResponse:
    """Lists the builds, with the open runs that no other live build can continue."""
    return BuildsResponse(await wait_while_connected(request, client.list_builds()))


@router.get("/queues", name="queues")
async def list_queues(client: ClientDep) -> QueuesResponse:
    """Counts the waiting and running tasks, by queue and type."""
    return QueuesResponse(await client.queues())


class CountResponse(Struct):
    count: int


@router.get("/count", name="count_runs")
async def count_runs(
    request: Request, client: ClientDep, query: Annotated[RunFilters, Query()]
) -> CountResponse:
    """The number of runs that the list has with the same filters."""
    call = client.count(**query.to_client_filters())
    return CountResponse(await wait_while_connected(request, call))
