"""Commands that list runs, workers, builds and queues."""

from collections.abc import Sequence
from contextlib import aclosing
from typing import Any

import click

from perdure.cli.base import command, connect, json_option
from perdure.cli.output import (
    Columns,
    format_cell,
    format_count,
    print_json_array,
    print_notice,
    print_records,
)
from perdure.cli.parameters import filter_options, ignored_json_option, omit_unset
from perdure.shared.protocol.value_types import Route
from perdure.starter.client import MAX_PAGE_RUNS, Client
from perdure.starter.records import BuildInfo, QueueInfo, RunInfo, WorkerInfo

DEFAULT_LIMIT = 100


def _format_type(name: str, version: str) -> str:
    return f"{name}@{version}" if version else name


def _list_user_types(routes: Sequence[Route]) -> list[str]:
    user_routes = (route for route in routes if not route.name.startswith("perdure."))
    return sorted({_format_type(route.name, route.version) for route in user_routes})


async def _find_runs(client: Client, limit: int, filters: dict[str, Any]) -> list[RunInfo]:
    """Reports the progress of a long search on standard error."""
    runs, cursor, scanned_count = list[RunInfo](), None, 0
    while True:
        page_size = min(limit - len(runs), MAX_PAGE_RUNS)
        page = await client.list_page(limit=page_size, cursor=cursor, **filters)
        runs += page.runs
        if (cursor := page.cursor) is None or len(runs) == limit:
            return runs
        scanned_count += page.scanned_count
        if len(page.runs) < page_size:
            progress = (
                f"{format_count(scanned_count, 'run')}, back to {format_cell(page.scanned_to)}"
            )
            print_notice(f"searched {progress}; found {len(runs):,}")


@command("list")
@filter_options
@click.option(
    "--limit",
    type=click.IntRange(1),
    help=f"The maximum number of runs.  [default: {DEFAULT_LIMIT}; all with --json]",
)
@json_option
async def list_runs(limit: int | None, as_json: bool, **filters: Any) -> None:
    """List runs, newest first."""
    async with connect(store_only=True) as client:
        if as_json:
            async with aclosing(client.list(**omit_unset(filters), limit=limit)) as matches:
                await print_json_array([run] async for run in matches)
            return
        limit = limit or DEFAULT_LIMIT
        runs = await _find_runs(client, limit + 1, omit_unset(filters))
    columns: Columns[RunInfo] = {
        "ID": lambda run: run.id,
        "TYPE": lambda run: run.type,
        "STATUS": lambda run: run.status,
        "STARTED": lambda run: run.started,
        "CLOSED": lambda run: run.closed,
        "TAGS": lambda run: run.tags,
    }
    print_records(runs[:limit], columns, as_json, if_empty="no runs")
    if len(runs) > limit:
        print_notice(f"found more than {format_count(limit, 'run')}; raise --limit to list them")


@command("count")
@filter_options
@ignored_json_option
async def count_runs(**filters: Any) -> None:
    """Count the runs that match the filters."""
    async with connect(store_only=True) as client:
        click.echo(await client.count(**omit_unset(filters)))


@command("workers")
@json_option
async def list_workers(as_json: bool) -> None:
    """List the live deciders and workers, and the types that they serve."""
    async with connect() as client:
        members = await client.workers()
    columns: Columns[WorkerInfo] = {
        "NAME": lambda member: member.name,
        "ROLE": lambda member: member.role,
        "BUILD": lambda member: member.build_id,
        "STATE": lambda member: member.state,
        "BUSY": lambda member: f"{member.running}/{member.slots}",
        "QUEUES": lambda member: sorted({route.queue for route in member.serving}),
        "SERVES": lambda member: _list_user_types(member.serving),
    }
    print_records(members, columns, as_json, if_empty="no live deciders or workers")


@command("builds")
@json_option
async def list_builds(as_json: bool) -> None:
    """List the builds, newest first, with the open runs that no other live build can continue.

    An old build can be stopped once it has none.
    """
    async with connect() as client:
        builds = await client.list_builds()
    columns: Columns[BuildInfo] = {
        "BUILD": lambda build: build.id,
        "DECIDERS": lambda build: sum(member.role == "decider" for member in build.members),
        "WORKERS": lambda build: sum(member.role == "worker" for member in build.members),
        "OPEN RUNS THAT NEED IT": lambda build: build.open_run_count,
    }
    print_records(builds, columns, as_json, if_empty="no live builds")


@command("queues")
@json_option
async def list_queues(as_json: bool) -> None:
    """Show the number of waiting and running tasks, by queue and type."""
    async with connect() as client:
        queues = await client.queues()
    columns: Columns[QueueInfo] = {
        "QUEUE": lambda queue: queue.queue,
        "KIND": lambda queue: queue.kind,
        "TYPE": lambda queue: _format_type(queue.name, queue.version),
        "WAITING": lambda queue: queue.waiting,
        "RUNNING": lambda queue: queue.running,
        "WORKERS": lambda queue: queue.workers,
        "WAITING SINCE": lambda queue: queue.oldest,
    }
    print_records(queues, columns, as_json, if_empty="no tasks are waiting or running")
