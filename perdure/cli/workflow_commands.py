"""Commands that start a workflow or act on one."""

import functools
from typing import Any

import click

import perdure
from perdure.cli import parameters
from perdure.cli.base import AsyncFunction, CommandDecorator, Group, command, connect, json_option
from perdure.cli.output import escape_text, print_json, print_notice, print_payload
from perdure.cli.parameters import id_argument, ignored_json_option, read_arguments
from perdure.cli.progress import wait_with_progress, warn_if_no_decider
from perdure.shared.definitions import create_named_activity

handler_arguments = parameters.combine_options(
    id_argument,
    click.argument("handler_name", metavar="NAME"),
    parameters.values_argument,
    parameters.context_option,
)
message_id_option = click.option(
    "--id", "message_id", help="A message id. Messages with the same id take effect once."
)
start_options = parameters.combine_options(
    click.option("--id", help="The workflow id, an idempotency key.  [default: generated]"),
    click.option("--wait", is_flag=True, help="Wait, and print the result as JSON."),
    click.option(
        "--if-exists",
        type=click.Choice(["fail", "attach", "rerun"]),
        help="What to do if the id is in use.  [default: fail]",
    ),
    click.option("--delay", type=parameters.DURATION, help="Delay the start by this duration."),
    parameters.run_options,
    parameters.attribute_option,
    parameters.context_option,
    json_option,
)


def _print_confirmation(workflow_id: str, confirmation: str, as_json: bool) -> None:
    if as_json:
        print_json({"id": workflow_id, "done": confirmation})
    else:
        print_notice(f"{workflow_id}: {confirmation}")


def action_command(name: str, confirmation: str) -> CommandDecorator:
    """Like `command`, for a function that takes the handle of workflow ID and prints nothing."""

    def create_command(function: AsyncFunction) -> click.Command:
        @functools.wraps(function)
        async def run_action(workflow_id: str, as_json: bool, **options: Any) -> None:
            async with connect() as client:
                await function(client.handle(workflow_id), **options)
            _print_confirmation(workflow_id, confirmation, as_json)

        return json_option(command(name)(id_argument(run_action)))

    return create_command


def print_started_run(handle: perdure.Handle[Any], as_json: bool) -> None:
    if as_json:
        print_json({"id": handle.id, "run_id": handle.run_id})
    else:
        click.echo(escape_text(handle.id))


async def start_and_report(
    workflow: Any, *values: Any, wait: bool, as_json: bool, **options: Any
) -> None:
    """Takes the values of `start_options` as keyword arguments."""
    async with connect() as client:
        handle = await client.start(workflow, *values, **parameters.omit_unset(options))
        has_update = options.get("update") is not None
        if wait or has_update:
            print_notice(f"started {handle.id}")
        else:
            print_started_run(handle, as_json)
        if has_update:
            print_payload(await wait_with_progress(handle, handle.get_start_update_result()))
        if wait:
            print_payload(await wait_with_progress(handle, handle.result()))


def _build_message_options(kind: str, help: str) -> parameters.Decorator:
    return parameters.combine_options(
        click.option(f"--{kind}", metavar="NAME", help=help),
        click.option(
            f"--{kind}-arg",
            f"{kind}_args",
            metavar="ARG",
            multiple=True,
            help=f"An argument of the {kind}. Repeatable.",
        ),
        click.option(f"--{kind}-id", help=f"The {kind}'s message id."),
    )


@command("start")
@click.argument("workflow")
@parameters.values_argument
@start_options
@click.option(
    "--activity", "is_activity", is_flag=True, help="Start an activity as a standalone task."
)
@click.option(
    "--limit", "limit_key", metavar="KEY", help="Share a limit with the runs that have this key."
)
@click.option("--limit-concurrency", type=int, help="The maximum number of those runs at a time.")
@click.option("--limit-rate", type=int, help="The maximum number that begin in each --limit-per.")
@click.option("--limit-per", type=parameters.DURATION, help="The rate's period.  [default: 1s]")
@_build_message_options("signal", "Send this signal with the start, or to the open run.")
@_build_message_options("update", "The same for an update. Its result is printed as JSON.")
async def start_workflow(
    workflow: str, texts: tuple[str, ...], is_activity: bool, limit_key: str | None, **options: Any
) -> None:
    """Start a workflow and print its id.

    ARG is JSON, @file or - for standard input. Other text is read as a string.
    """
    limits = {name: options.pop(f"limit_{name}") for name in ("concurrency", "rate", "per")}
    limits = parameters.omit_unset(limits)
    if limit_key is not None:
        options["limit"] = perdure.Limit(limit_key, **limits)
    elif limits:
        raise click.UsageError(f"--limit-{min(limits)} requires --limit KEY")
    for name in "signal_args", "update_args":
        options[name] = tuple(read_arguments(options[name]))
    target = create_named_activity(workflow) if is_activity else workflow
    await start_and_report(target, *read_arguments(texts), **options)


@command("result")
@id_argument
@ignored_json_option
async def print_result(workflow_id: str) -> None:
    """Wait for a workflow to close, and print its result as JSON."""
    async with connect() as client:
        handle = client.handle(workflow_id)
        print_payload(await wait_with_progress(handle, handle.result()))


@command("signal")
@handler_arguments
@message_id_option
@json_option
async def send_signal(
    workflow_id: str,
    handler_name: str,
    texts: tuple[str, ...],
    message_id: str | None,
    as_json: bool,
) -> None:
    """Send a signal. It is committed before this command returns."""
    values = read_arguments(texts)
    async with connect() as client:
        await client.handle(workflow_id).signal(handler_name, *values, id=message_id)
    _print_confirmation(workflow_id, "signalled", as_json)


@command("query")
@handler_arguments
@ignored_json_option
async def send_query(workflow_id: str, handler_name: str, texts: tuple[str, ...]) -> None:
    """Send a query, and print its result as JSON."""
    values = read_arguments(texts)
    async with connect() as client:
        with warn_if_no_decider():
            print_payload(await client.handle(workflow_id).query(handler_name, *values))


@command("update")
@handler_arguments
@message_id_option
@click.option("--no-wait", is_flag=True, help="Return once the update is accepted.")
@ignored_json_option
async def send_update(
    workflow_id: str,
    handler_name: str,
    texts: tuple[str, ...],
    message_id: str | None,
    no_wait: bool,
) -> None:
    """Send an update, and print its result as JSON."""
    values = read_arguments(texts)
    async with connect() as client:
        handle = client.handle(workflow_id)
        if no_wait:
            await wait_with_progress(
                handle, handle.start_update(handler_name, *values, id=message_id)
            )
            print_notice(f"{workflow_id}: update accepted")
        else:
            update = handle.update(handler_name, *values, id=message_id)
            print_payload(await wait_with_progress(handle, update))


@action_command("cancel", "cancel requested")
async def cancel_workflow(handle: perdure.Handle[Any]) -> None:
    """Request the cancellation of a workflow. Its cleanup code runs before it closes."""
    await handle.cancel()


@action_command("terminate", "terminated")
@click.option("--reason", help="Recorded in the history.")
async def terminate_workflow(handle: perdure.Handle[Any], reason: str | None) -> None:
    """Stop a workflow immediately, without running its cleanup code."""
    await handle.terminate(reason)


@action_command("delete", "deleted")
async def delete_workflow(handle: perdure.Handle[Any]) -> None:
    """Permanently delete a closed workflow and its history."""
    await handle.delete()


activity_group = Group("activity", help="Finish an activity that called complete_later().")


@command("complete", activity_group)
@click.argument("task_token", metavar="TOKEN")
@click.argument("text", metavar="[RESULT]", default="null")
async def complete_activity(task_token: str, text: str) -> None:
    """Complete an activity. RESULT is JSON, @file, - or a string."""
    result = parameters.read_argument(text, "RESULT")
    async with connect() as client:
        await client.complete_activity(task_token, result)
    print_notice("activity completed")


@command("fail", activity_group)
@click.argument("task_token", metavar="TOKEN")
@click.argument("message")
async def fail_activity(task_token: str, message: str) -> None:
    """Fail an activity."""
    async with connect() as client:
        await client.fail_activity(task_token, message)
    print_notice("activity failed")
