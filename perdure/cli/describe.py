"""`perdure describe`, which shows one run's state."""

from collections.abc import Iterator
from typing import Any

import click
import msgspec

from perdure.cli.base import command, connect, json_option
from perdure.cli.output import print_fields, print_json, truncate_text
from perdure.cli.parameters import id_argument, run_id_option
from perdure.shared.json_output import to_json
from perdure.shared.payloads.failures import summarize_failure
from perdure.shared.protocol.value_types import FailureInfo, Status
from perdure.starter.records import Description

MAX_RESULT_WIDTH = 500


def _format_failure(failure: FailureInfo | None) -> Iterator[str]:
    while failure is not None:
        yield summarize_failure(failure)
        yield from failure.traceback.splitlines()
        failure = failure.cause


def _iter_fields(run: Description) -> Iterator[tuple[str, object]]:
    yield "Id", run.id
    yield "Run", run.run_id + (" (archived)" if run.archived else "")
    yield "Type", run.type
    yield "Status", run.status
    yield "Queue", run.queue
    yield "Build", run.build_id
    yield "Priority", run.priority or None
    yield "Tags", run.tags
    yield "Attributes", [f"{name} = {to_json(value)}" for name, value in run.attributes.items()]
    yield "Parent", run.parent and run.parent.workflow_id
    yield "Earlier run", run.continued_from
    yield "Next run", run.continued_as
    yield "Started", run.started
    yield "Closed", run.closed
    yield "Events", run.event_count
    yield "Streams", run.streams
    yield "Cancel", "requested" if run.cancel_requested else None
    yield "Waiting for", run.waiting_for
    yield "Rejected", [f"event {item.event_id}: {item.reason}" for item in run.rejected_signals]
    yield "Stuck", [*_format_failure(run.stuck)]
    yield "Failure", [*_format_failure(run.failure)]
    if run.status is Status.COMPLETED:
        yield "Result", truncate_text(to_json(run.result), MAX_RESULT_WIDTH)


def _format_stack(tasks: list[dict[str, Any]]) -> Iterator[str]:
    for task in tasks:
        yield f"{task['task']}: {task['waiting_for']}"
        for frame in task["frames"]:
            yield "  {file}:{line} in {function}: {source}".format_map(frame)


@command("describe")
@id_argument
@run_id_option
@click.option("--stack", is_flag=True, help="Also query a decider for the workflow's stack trace.")
@json_option
async def describe_run(workflow_id: str, run_id: str | None, stack: bool, as_json: bool) -> None:
    """Show a run's state and pending operations."""
    async with connect() as client:
        handle = client.handle(workflow_id, run_id=run_id)
        run = await handle.describe()
        tasks = await handle.stack() if stack else []
    if as_json:
        print_json(msgspec.to_builtins(run) | ({"stack": tasks} if stack else {}))
    else:
        print_fields([*_iter_fields(run), ("Stack", [*_format_stack(tasks)])])
