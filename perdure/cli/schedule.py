"""`perdure schedule`: commands for schedules."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import datetime
from typing import Any

import click

from perdure.cli import output, parameters
from perdure.cli.base import Group, command, connect, json_option
from perdure.cli.output import escape_text, print_fields, print_json, print_notice, print_records
from perdure.cli.parameters import DURATION, TIME, omit_unset, read_arguments
from perdure.cli.progress import warn_if_no_decider
from perdure.schedules import Schedule, ScheduleInfo
from perdure.starter.schedules import Schedules

schedule_group = Group("schedule", help="Start workflows on a schedule.")
name_argument = click.argument("schedule_name", metavar="NAME")
schedule_options = parameters.combine_options(
    parameters.values_argument,
    click.option("--cron", metavar="EXPRESSION", help="Such as '30 9 * * MON-FRI'."),
    click.option("--every", type=DURATION, help="An interval, such as 15m."),
    click.option("--timezone", metavar="ZONE", help="Such as Europe/Paris.  [default: UTC]"),
    click.option("--start", type=TIME, help="No firing before this time."),
    click.option("--end", type=TIME, help="No firing after this time."),
    click.option(
        "--overlap",
        type=click.Choice(["skip", "queue", "replace", "allow"]),
        help="What a firing does while the previous run is open.  [default: skip]",
    ),
    click.option(
        "--missed",
        type=click.Choice(["latest", "skip", "all"]),
        help="Which missed firings to run after an outage.  [default: latest]",
    ),
    click.option("--grace", type=DURATION, help="A firing this late is missed.  [default: 1m]"),
    parameters.run_options,
)


@asynccontextmanager
async def _connect_schedules() -> AsyncIterator[Schedules]:
    async with connect() as client:
        with warn_if_no_decider():
            yield client.schedules


def _format_timing(schedule: Schedule) -> str:
    return f"{schedule.cron} ({schedule.timezone})" if schedule.cron else f"every {schedule.every}"


def _format_state(info: ScheduleInfo) -> str:
    if info.blocked:
        return f"blocked: {info.blocked}"
    return "paused" if info.paused else "active" if info.upcoming else "ended"


def _format_upcoming(info: ScheduleInfo) -> list[str]:
    return [f"{fire_time:%a %Y-%m-%d %H:%M:%S %Z}" for fire_time in info.upcoming]


@command("create", schedule_group)
@name_argument
@click.argument("workflow")
@schedule_options
@click.option("--paused", is_flag=True, help="Start no runs until the schedule is resumed.")
@click.option(
    "--if-exists",
    type=click.Choice(["fail", "update"]),
    help="What to do if the name is in use.  [default: fail]",
)
async def create_schedule(
    schedule_name: str, workflow: str, texts: tuple[str, ...], **options: Any
) -> None:
    """Create a schedule. Times without an offset are in its time zone."""
    values = read_arguments(texts)
    async with _connect_schedules() as schedules:
        await schedules.create(schedule_name, workflow, *values, **omit_unset(options))
    confirmation = "created or updated" if options["if_exists"] == "update" else "created"
    print_notice(f"{schedule_name}: {confirmation}")


@command("update", schedule_group)
@name_argument
@click.argument("workflow", required=False)
@schedule_options
async def update_schedule(
    schedule_name: str, workflow: str | None, texts: tuple[str, ...], **options: Any
) -> None:
    """Change only the options that are passed. Passing WORKFLOW replaces all of its arguments."""
    values = read_arguments(texts)
    async with _connect_schedules() as schedules:
        await schedules.update(schedule_name, workflow, *values, **omit_unset(options))
    print_notice(f"{schedule_name}: updated")


@command("list", schedule_group)
@json_option
async def list_schedules(as_json: bool) -> None:
    """List schedules."""
    async with _connect_schedules() as schedules:
        infos = [info async for info in schedules.list()]
    columns: output.Columns[ScheduleInfo] = {
        "NAME": lambda info: info.schedule.name,
        "WORKFLOW": lambda info: info.schedule.workflow,
        "WHEN": lambda info: _format_timing(info.schedule),
        "STATE": _format_state,
        "NEXT": lambda info: _format_upcoming(info)[:1],
        "STARTED": lambda info: info.started,
    }
    print_records(infos, columns, as_json, if_empty="no schedules")


@command("describe", schedule_group)
@name_argument
@json_option
async def describe_schedule(schedule_name: str, as_json: bool) -> None:
    """Show a schedule, its next firings and its recent runs."""
    async with _connect_schedules() as schedules:
        info = await schedules.describe(schedule_name)
    if as_json:
        return print_json(info)
    schedule = info.schedule
    fields = {
        "Name": schedule.name,
        "Workflow": schedule.workflow,
        "Arguments": schedule.input,
        "Queue": schedule.queue,
        "When": _format_timing(schedule),
        "From": schedule.start,
        "Until": schedule.end,
        "Overlap": schedule.overlap,
        "Missed": f"{schedule.missed}, after {schedule.grace}",
        "State": _format_state(info),
        "Next": _format_upcoming(info),
        "Firings": f"{info.started} started, {info.skipped} skipped, {info.waiting} waiting",
        "Running": info.running,
        "Recent": info.recent,
    }
    return print_fields(fields.items())


@command("pause", schedule_group)
@name_argument
async def pause_schedule(schedule_name: str) -> None:
    """Start no runs until the schedule is resumed."""
    async with _connect_schedules() as schedules:
        await schedules.pause(schedule_name)
    print_notice(f"{schedule_name}: paused")


@command("resume", schedule_group)
@name_argument
async def resume_schedule(schedule_name: str) -> None:
    """Resume a schedule. Firings that fell within the pause are skipped."""
    async with _connect_schedules() as schedules:
        await schedules.resume(schedule_name)
    print_notice(f"{schedule_name}: resumed")


@command("trigger", schedule_group)
@name_argument
@click.option("--force", is_flag=True, help="Start it even if the previous run is still open.")
async def trigger_schedule(schedule_name: str, force: bool) -> None:
    """Start a run now, and print its id."""
    async with _connect_schedules() as schedules:
        click.echo(escape_text(await schedules.trigger(schedule_name, force=force)))


@command("backfill", schedule_group)
@name_argument
@click.argument("first", type=TIME)
@click.argument("last", type=TIME)
async def backfill_schedule(schedule_name: str, first: datetime, last: datetime) -> None:
    """Run the firings from FIRST to LAST. Prints their ids, and skips those that have run."""
    async with _connect_schedules() as schedules:
        workflow_ids = await schedules.backfill(schedule_name, first, last)
    for workflow_id in workflow_ids:
        click.echo(escape_text(workflow_id))
    print_notice(f"{schedule_name}: {len(workflow_ids):,} firings queued")


@command("delete", schedule_group)
@name_argument
async def delete_schedule(schedule_name: str) -> None:
    """Delete a schedule. Runs that it has started continue."""
    async with _connect_schedules() as schedules:
        await schedules.delete(schedule_name)
    print_notice(f"{schedule_name}: deleted")
