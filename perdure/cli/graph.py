"""`perdure graph`: commands for task graphs."""

import sys
from typing import TYPE_CHECKING, Any

import click

from perdure.cli import output, parameters
from perdure.cli.base import Group, command, connect, json_option
from perdure.cli.output import escape_text, format_count, print_json
from perdure.cli.workflow_commands import start_and_report, start_options
from perdure.graphs.graph import Graph
from perdure.graphs.rendering import render_graph, render_stage_summary
from perdure.shared.errors import AlreadyStarted, AppError
from perdure.shared.graphs.tasks import DELAY, PRIORITY, Task, compute_stages
from perdure.shared.json_output import to_json
from perdure.shared.payloads.codec import decode
from perdure.shared.protocol.limits import MAX_MESSAGE_BYTES

if TYPE_CHECKING:
    from perdure.shared.definitions.app import App
    from perdure.starter.visibility.graph_state import TaskState

MAX_ID_WIDTH = 40
MAX_MESSAGE_WIDTH = 100

graph_group = Group("graph", help="Check, run and inspect task graphs.")


def _load_graph(file: str) -> Graph:
    if file == "-":
        return Graph.parse(sys.stdin.buffer.read(MAX_MESSAGE_BYTES + 1), "<stdin>")
    return Graph.load(file)


def _describe_task(task: Task) -> str:
    if task.type is None:
        return "container"
    parts = [str(task.type)]
    if not task.type.idempotent:
        parts.append("at most once")
    if task.type.mode == PRIORITY:
        parts.append(f"priority {task.submit_value}")
    if task.type.mode == DELAY:
        from perdure.starter.records import to_datetime

        parts.append(f"not before {to_datetime(task.submit_value):%Y-%m-%d %H:%M:%S} UTC")
    return ", ".join(parts)


@command("check", graph_group)
@click.argument("file")
@json_option
async def check_graph(file: str, as_json: bool) -> None:
    """Validate a graph file and draw the graph. With --json, print the parsed graph."""
    graph = _load_graph(file)
    if as_json:
        print_json(graph.to_json())
        return
    stages = compute_stages(graph.tasks)
    tasks = [graph.tasks[task_id] for task_id in stages]
    rows = render_graph(
        {task.id: task.parents for task in tasks},
        {task.id: "●" if task.type else "○" for task in tasks},
    )
    if rows is None:
        lines = render_stage_summary(stages)
    else:
        width = min(MAX_ID_WIDTH, max((len(task.id) for task in tasks), default=0))
        pairs = zip(rows, tasks, strict=True)
        lines = [f"{row}  {task.id.ljust(width)}  {_describe_task(task)}" for row, task in pairs]
    container_count = sum(task.type is None for task in tasks)
    summary = (
        f"{format_count(len(tasks) - container_count, 'task')} "
        f"and {format_count(container_count, 'container')} "
        f"in {format_count(max(stages.values(), default=-1) + 1, 'stage')}"
    )
    click.echo("\n".join(map(escape_text, [*lines, summary])))


@command("start", graph_group)
@click.argument("file")
@start_options
async def start_graph(file: str, **options: Any) -> None:
    """Start a graph and print its workflow id."""
    await start_and_report(_load_graph(file), **options)


def _require_activities(graph: Graph, app: App) -> None:
    """No other worker will join, so a task whose activity `app` lacks would wait forever."""
    for task in graph.tasks.values():
        if task.type and (task.type.name, task.type.version) not in app.activities:
            defined = ", ".join(
                f"{name} (version {version})" if version else name
                for name, version in sorted(app.activities)
            )
            raise AppError(
                f"task {task.id!r} needs the activity {task.type}; the app has {defined or 'none'}"
            )


@command("run", graph_group)
@click.argument("file")
@parameters.apps_argument
@parameters.resume_id_option
@parameters.concurrency_option
@parameters.ignored_json_option
async def run_graph(
    file: str, sources: tuple[str, ...], workflow_id: str | None, concurrency: int | None
) -> None:
    """Run a graph on the embedded engine, and print its tasks' results as JSON."""
    from perdure.cli import hash_seed, run
    from perdure.shared.definitions.app import App

    await hash_seed.restart_for_embedded_engine()
    graph = _load_graph(file)
    task_options = [task.type.options for task in graph.tasks.values() if task.type]
    queues = [options["queue"] for options in task_options if "queue" in options]
    with run.redirect_stdout_to_stderr():
        app = App(*sources)
        _require_activities(graph, app)
        async with run.open_embedded_engine(app, queues, concurrency) as client:
            try:
                handle = await client.start(graph, id=workflow_id)
                output.print_notice(f"started {handle.id}")
            except AlreadyStarted:
                handle = client.handle(workflow_id or "")
                if decode((await run.get_started_event(handle)).input) != [graph.to_json()]:
                    message = f"--id {workflow_id!r} belongs to another workflow or another graph"
                    raise AlreadyStarted(message) from None
                output.print_notice(f"resuming {handle.id}")
            results = await run.wait_with_resume_hint(handle)
    output.print_payload(results)


@command("show", graph_group)
@parameters.id_argument
@click.argument("task_id", metavar="[TASK]", required=False)
@json_option
async def show_graph(workflow_id: str, task_id: str | None, as_json: bool) -> None:
    """Show a run's progress and each task's state, or one task with its result."""
    async with connect() as client:
        run = await client.handle(workflow_id).graph()
    if task_id is None and as_json:
        print_json(run.to_json())
    elif task_id is None:
        columns: output.Columns[TaskState] = {
            "TASK": lambda task: task.id,
            "ACTIVITY": lambda task: task.activity,
            "STATUS": lambda task: task.state,
            "WORKER": lambda task: task.worker,
            "MESSAGE": lambda task: output.truncate_text(task.message, MAX_MESSAGE_WIDTH),
        }
        output.print_table(run.tasks.values(), columns)
        click.echo(f"{run.status}: {run.done:,} of {format_count(run.total, 'task')} done")
    elif task_id not in run.tasks:
        raise click.ClickException(escape_text(f"graph {workflow_id!r} has no task {task_id!r}"))
    elif as_json:
        print_json(run.tasks[task_id].to_json())
    else:
        fields = run.tasks[task_id].to_json()
        fields["result"] = None if fields["result"] is None else to_json(fields["result"])
        output.print_fields((name.replace("_", " ").capitalize(), fields[name]) for name in fields)
