"""`perdure run`, and what it shares with `perdure graph run`."""

import asyncio
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractAsyncContextManager, ExitStack, contextmanager, redirect_stdout
from typing import Any

import click

from perdure.cli import parameters
from perdure.cli.base import command, load_settings
from perdure.cli.hash_seed import restart_for_embedded_engine
from perdure.cli.output import print_notice, print_payload
from perdure.cli.progress import wait_with_progress
from perdure.engine import embedded
from perdure.shared.definitions.app import App
from perdure.shared.errors import AlreadyStarted
from perdure.shared.payloads.codec import to_plain
from perdure.shared.protocol.events import WorkflowExecutionStarted
from perdure.shared.protocol.value_types import DEFAULT_QUEUE
from perdure.starter import Client, Handle


@contextmanager
def redirect_stdout_to_stderr() -> Iterator[None]:
    """Keeps what user code prints, in subprocesses too, apart from the command's result."""
    with ExitStack() as exit_stack:
        if sys.stdout is sys.__stdout__:
            original_fd = os.dup(1)
            exit_stack.callback(os.close, original_fd)
            exit_stack.callback(os.dup2, original_fd, 1)
            os.dup2(2, 1)
        exit_stack.enter_context(redirect_stdout(sys.stderr))
        yield


def open_embedded_engine(
    app: App, extra_queues: Sequence[str], concurrency: int | None
) -> AbstractAsyncContextManager[Client]:
    """The engine serves every queue that `app` names, since no other process will."""
    queues = {DEFAULT_QUEUE, *extra_queues}
    queues.update(activity.spec.queue for activity in app.activities.values())
    queues.update(workflow.spec.queue for workflow in app.workflows.values())
    return embedded(app, settings=load_settings(), queues=sorted(queues), concurrency=concurrency)


async def get_started_event(handle: Handle[Any]) -> WorkflowExecutionStarted:
    [event] = await handle.history(limit=1)
    assert isinstance(event, WorkflowExecutionStarted)
    return event


async def wait_with_resume_hint(handle: Handle[Any]) -> Any:
    try:
        return await wait_with_progress(handle, handle.result())
    except asyncio.CancelledError:
        print_notice(f"interrupted; resume with --id {handle.id}")
        raise


def _is_same_input(provided: Any, encoded: Any, stored: Any) -> bool:
    """Compares `encoded` with `stored` at the keys in `provided`, the command line's values.

    Other keys hold defaults, and a default such as a UUID differs on each call.
    """
    match provided, encoded, stored:
        case dict(), dict(), dict():
            return stored.keys() <= encoded.keys() and all(
                _is_same_input(provided[key], encoded.get(key), stored.get(key)) for key in provided
            )
        case list(), list(), list() if len(encoded) == len(stored):
            return all(map(_is_same_input, provided, encoded, stored, strict=False))
    return bool(encoded == stored)


async def _check_resumable(handle: Handle[Any], name: str, values: list[Any], encoded: str) -> None:
    """Raises `AlreadyStarted` unless the existing run has this workflow name and these values."""
    event = await get_started_event(handle)
    message = f"--id {handle.id!r} belongs to a run of {event.workflow.name}"
    if event.workflow.name != name:
        raise AlreadyStarted(message)
    is_first_run = not event.continued_execution_run_id
    if is_first_run and not _is_same_input(values, to_plain(encoded), to_plain(event.input)):
        raise AlreadyStarted(f"{message} with other arguments")


@command("run")
@click.argument("target", metavar="APP:WORKFLOW")
@parameters.values_argument
@parameters.resume_id_option
@click.option("--queue", "queues", multiple=True, help="An extra task queue to serve. Repeatable.")
@parameters.concurrency_option
@parameters.context_option
@parameters.ignored_json_option
async def run_workflow(
    target: str,
    texts: tuple[str, ...],
    workflow_id: str | None,
    queues: tuple[str, ...],
    concurrency: int | None,
) -> None:
    """Run one workflow on the embedded engine, and print its result as JSON.

    APP is a module name or a file path. ARG is JSON, @file or - for standard input; other text is
    read as a string.
    """
    source, _, name = target.rpartition(":")
    if not source or not name:
        raise click.ClickException(f"expected APP:WORKFLOW, such as app.py:order, got {target!r}")
    await restart_for_embedded_engine()
    values = parameters.read_arguments(texts)
    with redirect_stdout_to_stderr():
        app = App(source)
        workflow: Any = app.get_workflow(name)
        encoded = workflow.signature.encode_json_arguments(values)
        args, _ = workflow.signature.decode_arguments(encoded)
        async with open_embedded_engine(app, queues, concurrency) as client:
            try:
                handle = client.handle((await client.start(workflow, *args, id=workflow_id)).id)
                print_notice(f"started {handle.id}")
            except AlreadyStarted:
                handle = client.handle(workflow_id or "")
                await _check_resumable(handle, workflow.name, values, encoded)
                closed = (await handle.describe()).closed
                print_notice(
                    f"{handle.id} is already closed" if closed else f"resuming {handle.id}"
                )
            result = await wait_with_resume_hint(handle)
    print_payload(result)
