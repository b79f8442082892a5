"""Commands that repair one run, or every run that matches a filter."""

import signal
import sys
from typing import Any, TextIO

import click

import perdure
from perdure.cli.base import command, connect, json_option
from perdure.cli.output import Columns, format_count, print_records
from perdure.cli.parameters import filter_options, id_argument, omit_unset, read_json_file
from perdure.cli.workflow_commands import action_command, print_started_run
from perdure.shared.json_output import to_json
from perdure.starter.records import RepairResult

ACTIONS = ["pause", "resume", "retry-now", "retry", "cancel", "terminate"]
RESULT_COLUMNS: Columns[RepairResult] = {
    "ID": lambda result: result.id,
    "OUTCOME": lambda result: result.note,
}
force_option = click.option(
    "--force", is_flag=True, help="Proceed even after a compensation or an at-most-once activity."
)


@action_command("pause", "paused")
async def pause_workflow(handle: perdure.Handle[Any]) -> None:
    """Stop a workflow from starting new steps until it is resumed."""
    await handle.pause()


@action_command("resume", "resumed")
async def resume_workflow(handle: perdure.Handle[Any]) -> None:
    """Resume a paused workflow."""
    await handle.resume()


@action_command("retry-now", "retrying now")
@click.option("--activity", "activity_id", metavar="ID", help="Only the activity with this id.")
async def retry_now(handle: perdure.Handle[Any], activity_id: str | None) -> None:
    """Skip the retry backoff of a run's activities, and of a stuck run's decision task."""
    await handle.retry_now(activity_id)


@action_command("retry", "retried")
@force_option
async def retry_workflow(handle: perdure.Handle[Any], force: bool) -> None:
    """Run a failed workflow again from its failed step, under the same id."""
    await handle.retry(force=force)


@command("fork")
@id_argument
@click.argument("event_id", metavar="EVENT", type=int)
@click.option("--id", "new_id", help="The new workflow's id.  [default: generated]")
@force_option
@json_option
async def fork_workflow(
    workflow_id: str, event_id: int, new_id: str | None, force: bool, as_json: bool
) -> None:
    """Start a new workflow from a copy of a history up to EVENT, and print its id."""
    async with connect() as client:
        new_handle = await client.handle(workflow_id).fork(event_id, id=new_id, force=force)
    print_started_run(new_handle, as_json)


@command("repair")
@click.argument("action", type=click.Choice(ACTIONS))
@filter_options
@click.option("--all", "all_runs", is_flag=True, help="Apply the action without a filter.")
@click.option("--limit", type=click.IntRange(1), help="The maximum number of runs, newest first.")
@click.option("--dry-run", is_flag=True, help="Show what would be done, and change nothing.")
@click.option("--save-plan", type=click.File("w", "utf-8"), help="Save a dry run to this file.")
@click.option("--plan", "plan_path", metavar="FILE", help="Only the runs of this saved dry run.")
@click.option("--yes", is_flag=True, help="On a terminal, skip the dry run and the confirmation.")
@force_option
@json_option
async def repair_runs(
    action: Any,
    all_runs: bool,
    dry_run: bool,
    save_plan: TextIO | None,
    plan_path: str | None,
    yes: bool,
    force: bool,
    as_json: bool,
    limit: int | None,
    **filters: Any,
) -> None:
    """Apply ACTION to every run that matches the filters.

    On a terminal, it shows a dry run, asks for confirmation, and changes only the runs shown.
    """
    dry_run = dry_run or save_plan is not None
    if not (any(filters.values()) or all_runs or dry_run or plan_path):
        raise click.ClickException("expected a filter, or --all to apply the action to every run")
    selection = omit_unset(filters | {"limit": limit})
    if plan_path is not None:
        selection["plan"] = read_json_file(plan_path)
        if not isinstance(selection["plan"], list):
            raise click.ClickException(f"{plan_path} must hold the JSON array of a dry run")

    async def run_repair(**options: Any) -> list[RepairResult]:
        async with connect() as client:
            results = await client.repair(action.replace("-", "_"), force=force, **options)
        print_records(results, RESULT_COLUMNS, as_json, if_empty="no runs match")
        return results

    is_interactive = sys.stdin.isatty() and sys.stdout.isatty()
    needs_confirmation = is_interactive and not (dry_run or plan_path or yes or as_json)
    results = await run_repair(dry_run=dry_run or needs_confirmation, **selection)
    if save_plan is not None:
        save_plan.write(to_json(results, indent=2) + "\n")
    run_count = sum(result.note.startswith("would") for result in results)
    if needs_confirmation and run_count:
        _confirm(f"Apply {action} to {format_count(run_count, 'run')}?")
        results = await run_repair(plan=results)
    if any(result.note.startswith("refused") for result in results):
        raise click.exceptions.Exit(1)


def _confirm(question: str) -> None:
    """The event loop's handler of Ctrl-C only cancels its task, which would not end the prompt."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        click.confirm(question, abort=True)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
