"""Commands that run roles: one per service, and `node` and `dev`, which run several."""

import gc
import os
import threading
from contextlib import AbstractAsyncContextManager, AsyncExitStack, nullcontext
from typing import Any

import click

from perdure.cli.base import command, load_settings
from perdure.cli.hash_seed import restart_with_hash_seed
from perdure.cli.parameters import PORT, apps_argument, concurrency_option
from perdure.cli.signals import logger, wait_for_stop_signal
from perdure.shared.config.settings import ROLE_NAMES, Settings
from perdure.shared.errors import SettingsError
from perdure.shared.protocol.value_types import DEFAULT_QUEUE

EXIT_TIMEOUT_S = 1.0
COORDINATOR_GC_THRESHOLD = 200_000

queues_option = click.option(
    "--queue",
    "queues",
    multiple=True,
    default=[DEFAULT_QUEUE],
    show_default=True,
    help="A task queue to serve. Repeatable.",
)


def _load_service_settings(role_name: str) -> Settings:
    settings = load_settings()
    if not settings.uses_services:
        raise SettingsError(
            f"the {role_name} needs PERDURE_REDIS_URL and PERDURE_AMQP_URL; "
            "`perdure dev` runs without servers"
        )
    return settings


def _format_types(label: str, definitions: dict[tuple[str, str], Any]) -> str:
    names = ", ".join(sorted({name for name, _ in definitions}))
    return f"{label} {names}" if names else f"no {label}"


async def _run_service(
    role_context: AbstractAsyncContextManager[Any], settings: Settings, description: str
) -> None:
    from perdure.telemetry.setup import serve_monitoring

    # The exit stack closes last, so that the probes still respond while a worker drains.
    async with AsyncExitStack() as exit_stack, role_context as role:
        await exit_stack.enter_async_context(serve_monitoring(settings, [role]))
        await _wait_until_stopped(settings, description)
    logger.info("stopped")


async def _wait_until_stopped(settings: Settings, description: str) -> None:
    ready_message = f"{settings.name} is ready in namespace {settings.namespace}"
    await wait_for_stop_signal(f"{ready_message}: {description}")


def _bound_exit_time() -> None:
    """The interpreter would join an activity's blocked thread before it exits."""
    from perdure.activity_worker.execution.thread_jobs import list_blocked_thread_ids

    if list_blocked_thread_ids():
        exit_timer = threading.Timer(EXIT_TIMEOUT_S, os._exit, [0])
        exit_timer.daemon = True
        exit_timer.start()


@command("coordinator", log_level="INFO")
async def serve_coordinator() -> None:
    """Run a coordinator, which writes histories and dispatches tasks. Several share the shards."""
    from perdure.engine.roles import run_coordinator

    # It runs no user code and creates almost no cycles, so a collection only traverses its cache.
    gc.set_threshold(COORDINATOR_GC_THRESHOLD)
    settings = _load_service_settings("coordinator")
    await _run_service(run_coordinator(settings), settings, "coordinator")


@command("decider", log_level="INFO")
@apps_argument
@queues_option
async def serve_decider(sources: tuple[str, ...], queues: tuple[str, ...]) -> None:
    """Run a decider for the workflows in each APP, a module name or a file path."""
    settings = _load_service_settings("decider")
    await restart_with_hash_seed(settings)  # before the slow imports
    from perdure.engine.roles import run_decider
    from perdure.shared.definitions.app import App

    app = App(*sources)
    description = f"decider for {_format_types('workflows', app.workflows)} on {', '.join(queues)}"
    await _run_service(run_decider(settings, app, queues=queues), settings, description)


@command("worker", log_level="INFO")
@apps_argument
@queues_option
@concurrency_option
async def serve_worker(sources: tuple[str, ...], queues: tuple[str, ...], **options: Any) -> None:
    """Run a worker for the activities in each APP, a module name or a file path.

    On SIGTERM it drains: it accepts no new tasks, and waits for the running ones.
    """
    from perdure.engine.roles import run_worker
    from perdure.shared.definitions.app import App

    settings, app = _load_service_settings("worker"), App(*sources)
    if not app.activities:
        raise click.UsageError(f"APP must define an activity, got none in {', '.join(sources)}")
    description = f"worker for {_format_types('activities', app.activities)} on {', '.join(queues)}"
    await _run_service(run_worker(settings, app, queues=queues, **options), settings, description)
    _bound_exit_time()


@command("node", log_level="INFO")
@apps_argument
@click.option(
    "--role",
    "roles",
    type=click.Choice(ROLE_NAMES),
    multiple=True,
    default=ROLE_NAMES,
    help="A role to run. Repeatable.  [default: all three]",
)
@queues_option
@concurrency_option
async def serve_node(sources: tuple[str, ...], roles: tuple[str, ...], **options: Any) -> None:
    """Run several roles in one process, for the workflows and activities in each APP.

    Their messages bypass the broker, and a task stays in the process while it has a free slot.
    On SIGTERM it drains, like a worker.
    """
    if options["concurrency"] is not None and "worker" not in roles:
        raise click.UsageError("--concurrency has no effect without --role worker")
    settings = _load_service_settings("node")
    if "decider" in roles:
        await restart_with_hash_seed(settings)  # before the slow imports
    from perdure.engine.roles import SERVICE_DRAIN_S, run_node_roles
    from perdure.shared.definitions.app import App

    app, queues = App(*sources), ", ".join(options["queues"])
    descriptions = {
        "coordinator": "coordinator",
        "decider": f"decider for {_format_types('workflows', app.workflows)} on {queues}",
        "worker": f"worker for {_format_types('activities', app.activities)} on {queues}",
    }
    options |= {"roles": roles, "drain_timeout_s": SERVICE_DRAIN_S, "with_monitoring": True}
    async with run_node_roles(settings, app, **options):
        await _wait_until_stopped(settings, "; ".join(map(descriptions.__getitem__, roles)))
    logger.info("stopped")
    _bound_exit_time()


@command("dev", log_level="INFO")
@apps_argument
@queues_option
@concurrency_option
@click.option("--port", type=PORT, help="The console's port.  [default: 8080]")
@click.option("--no-console", is_flag=True, help="Do not serve the console.")
async def serve_all_roles(
    sources: tuple[str, ...], port: int | None, no_console: bool, **options: Any
) -> None:
    """Run every role and the console in one process. Other commands and connect() can use it."""
    settings = load_settings()
    await restart_with_hash_seed(settings)  # before the slow imports
    from perdure.cli.serve import serve_dev_console
    from perdure.engine.roles import run_all_roles, run_node_roles
    from perdure.shared.definitions.app import App

    app = App(*sources)
    location = f"namespace {settings.namespace}" if settings.uses_services else settings.db
    workflows = _format_types("workflows", app.workflows)
    activities = _format_types("activities", app.activities)
    queues = ", ".join(options["queues"])
    run_roles = run_node_roles if settings.uses_services else run_all_roles
    async with (
        run_roles(settings, app, with_monitoring=True, **options) as client,
        nullcontext() if no_console else serve_dev_console(client, settings, port),
    ):
        await wait_for_stop_signal(f"ready on {location}: {workflows} and {activities} on {queues}")
    logger.info("stopped")
