"""Builds the roles from settings, starts them, and stops them in reverse order."""

import asyncio
import contextlib
import inspect
import logging
import pkgutil
from collections.abc import AsyncIterator, Callable, Collection, Coroutine, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

from perdure.activity_worker.execution.attempt import WorkerServices
from perdure.activity_worker.execution.process_pool import reject_worker_in_subprocess
from perdure.activity_worker.resources import open_resources
from perdure.activity_worker.worker import Worker
from perdure.coordinator import Coordinator
from perdure.decider import Decider
from perdure.engine.backends import Backend, open_backend, translate_connection_errors
from perdure.engine.clients import open_client
from perdure.graphs.runner import build_graph_workflow
from perdure.schedules import runner
from perdure.shared.backends import require_durable
from perdure.shared.builds.announcement import create_announcement
from perdure.shared.config.settings import ROLE_NAMES, Settings
from perdure.shared.definitions import to_ms
from perdure.shared.definitions.app import App
from perdure.shared.errors import SettingsError
from perdure.shared.module_loader import load_module
from perdure.shared.protocol.builds import Announcement
from perdure.shared.protocol.limits import check_name
from perdure.shared.protocol.value_types import DEFAULT_QUEUE
from perdure.shared.transport.direct import DirectTransport
from perdure.shared.transport.hub import Hub
from perdure.starter import Client
from perdure.starter.activity_clients import WorkerClients, create_client, open_archive
from perdure.starter.records import RunInfo
from perdure.starter.retention.retention_sweeper import RetentionPolicy, RetentionSweeper
from perdure.starter.rpc.lazy_rpc_client import LazyRpcClient
from perdure.telemetry.sentry import report_to_sentry
from perdure.telemetry.setup import serve_monitoring

SERVICE_DRAIN_S = 25.0
IN_PROCESS_DRAIN_S = 5.0

_announcements = WeakKeyDictionary[App, dict[str | None, Announcement]]()

logging.getLogger("perdure").addFilter(report_to_sentry)


@contextlib.asynccontextmanager
async def run_coordinator(settings: Settings) -> AsyncIterator[Coordinator]:
    async with (
        open_backend(settings) as backend,
        open_coordinator(backend) as coordinator,
        open_retention_sweeper(backend),
    ):
        yield coordinator


@contextlib.asynccontextmanager
async def run_decider(
    settings: Settings, app: App, queues: Sequence[str]
) -> AsyncIterator[Decider]:
    async with open_backend(settings) as backend, open_decider(backend, app, queues) as decider:
        yield decider


@contextlib.asynccontextmanager
async def run_worker(
    settings: Settings, app: App, queues: Sequence[str], concurrency: int | None
) -> AsyncIterator[Worker]:
    async with (
        open_backend(settings) as backend,
        open_worker(backend, app, queues, concurrency, SERVICE_DRAIN_S, sidecar=True) as worker,
    ):
        yield worker


@contextlib.asynccontextmanager
async def run_all_roles(settings: Settings, app: App, **options: Any) -> AsyncIterator[Client]:
    """Runs every role on the file that `settings` names, or with every message on the broker."""
    async with open_backend(settings) as backend, open_roles(backend, app, **options) as client:
        yield client


@contextlib.asynccontextmanager
async def run_node_roles(settings: Settings, app: App, **options: Any) -> AsyncIterator[Client]:
    """Runs roles on the services, with direct delivery between them and to the client."""
    async with open_backend(settings) as backend:
        hub, create_transport = Hub(), backend.create_transport
        node = replace(backend, create_transport=lambda: DirectTransport(hub, create_transport()))
        async with open_roles(node, app, **options) as client:
            yield client


@contextlib.asynccontextmanager
async def open_roles(
    backend: Backend,
    app: App,
    *,
    roles: Collection[str] = ROLE_NAMES,
    queues: Sequence[str] = (DEFAULT_QUEUE,),
    concurrency: int | None = None,
    drain_timeout_s: float = IN_PROCESS_DRAIN_S,
    with_monitoring: bool = False,
    with_sidecar: bool = True,
) -> AsyncIterator[Client]:
    """The coordinator stops last, so that it commits what the members report as they stop."""
    election = backend.election
    started: list[Coordinator | Decider | Worker] = []
    async with contextlib.AsyncExitStack() as stack:
        enter = stack.enter_async_context
        if election is not None:
            stack.enter_context(election.lock_members_file())
            election.observe_coordinator(started.append)
        elif "coordinator" in roles:
            started.append(await enter(open_coordinator(backend)))
        if "decider" in roles:
            started.append(await enter(open_decider(backend, app, queues)))
        if "coordinator" in roles:
            await enter(open_retention_sweeper(backend))
        # These two close after the worker has drained: its activities may be using the client.
        client = await enter(open_client(backend, interceptors=app.interceptors))
        monitoring_stack = await enter(contextlib.AsyncExitStack())
        if "worker" in roles:
            # A leader's worker can block only together with the coordinator that monitors it.
            sidecar = with_sidecar and not (election and election.is_leader)
            worker = open_worker(
                backend, app, queues, concurrency, drain_timeout_s, sidecar=sidecar
            )
            started.append(await enter(worker))
        if with_monitoring:
            await monitoring_stack.enter_async_context(serve_monitoring(backend.settings, started))
        yield client


@contextlib.asynccontextmanager
async def open_coordinator(
    backend: Backend, *, single_coordinator: bool = False
) -> AsyncIterator[Coordinator]:
    coordinator = Coordinator(
        backend.store,
        backend.create_transport(),
        backend.runtime,
        name=backend.settings.name,
        shards=backend.settings.shards,
        single_coordinator=single_coordinator,
    )
    with translate_connection_errors():
        await require_durable(backend.store, backend.settings)
    async with _run_role(coordinator):
        yield coordinator


def open_decider(
    backend: Backend, app: App, queues: Sequence[str], *, verify: bool = False
) -> contextlib.AbstractAsyncContextManager[Decider]:
    archive = open_archive(backend.settings)
    decider = Decider(
        App(app, build_graph_workflow(app), runner),
        backend.store,
        backend.create_transport(),
        backend.runtime,
        name=backend.settings.name,
        queues=_check_queues(queues),
        payload_processor=backend.payload_processor,
        verify=verify,
        find_archived_run=archive.find_run if archive else None,
        announcement=_get_announcement(app, backend.settings.build_id),
    )
    return _run_role(decider)


@contextlib.asynccontextmanager
async def open_worker(
    backend: Backend,
    app: App,
    queues: Sequence[str],
    concurrency: int | None,
    drain_timeout_s: float,
    *,
    sidecar: bool = False,
    services: WorkerServices | None = None,
) -> AsyncIterator[Worker]:
    """Activities get `drain_timeout_s` to finish on a normal exit, and no time on an error.

    Without `services`, the worker opens its own.
    """
    queues = _check_queues(queues)
    async with (
        contextlib.nullcontext(services) if services else open_worker_services(backend, app)
    ) as services:
        worker = Worker(
            app,
            backend.create_transport(),
            backend.runtime,
            name=backend.settings.name,
            queues=queues,
            concurrency=concurrency,
            payload_processor=backend.payload_processor,
            sidecar=backend.settings if sidecar else None,
            announcement=_get_announcement(app, backend.settings.build_id),
            services=services,
        )
        async with _run_role(worker):
            yield worker
            if drain_timeout_s:
                await worker.drain(drain_timeout_s)


@contextlib.asynccontextmanager
async def open_worker_services(backend: Backend, app: App) -> AsyncIterator[WorkerServices]:
    reject_worker_in_subprocess()
    settings, store = backend.settings, backend.store
    rpc_client = LazyRpcClient(backend.create_transport(), backend.runtime)
    client = create_client(settings, store, rpc_client, backend.payload_processor, app.interceptors)
    async with (
        open_resources(app.list_resources()) as resources,
        contextlib.AsyncExitStack() as stack,
    ):
        clients = WorkerClients(client, settings, store)
        stack.push_async_callback(clients.close)
        yield WorkerServices(resources, clients)


@contextlib.asynccontextmanager
async def open_retention_sweeper(backend: Backend) -> AsyncIterator[None]:
    """Does nothing unless the settings archive or delete runs."""
    policy = build_retention_policy(backend.settings)
    async with contextlib.AsyncExitStack() as stack:
        if policy != RetentionPolicy():
            client = await stack.enter_async_context(open_client(backend))
            sweeper = RetentionSweeper(client.session, policy)
            await stack.enter_async_context(run_in_background(sweeper.run()))
        yield


@contextlib.asynccontextmanager
async def run_in_background(coroutine: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    task = asyncio.create_task(coroutine)
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])


@contextlib.asynccontextmanager
async def _run_role[R: Coordinator | Decider | Worker](role: R) -> AsyncIterator[R]:
    with translate_connection_errors():
        await role.start()
    try:
        yield role
    finally:
        await role.stop()


def _get_announcement(app: App, build_id: str | None) -> Announcement:
    """The decider and the worker of one process share it."""
    by_id = _announcements.setdefault(app, {})
    return by_id.get(build_id) or by_id.setdefault(build_id, create_announcement(app, build_id))


def build_retention_policy(settings: Settings) -> RetentionPolicy:
    def parse_age_ms(variable: str, age: timedelta | None) -> int | None:
        try:
            return None if age is None else to_ms(variable, age)
        except ValueError as error:
            raise SettingsError(str(error)) from None

    archive_after = settings.archive_after if settings.archive_url else None
    return RetentionPolicy(
        parse_age_ms("PERDURE_ARCHIVE_AFTER", archive_after),
        parse_age_ms("PERDURE_DELETE_AFTER", settings.delete_after),
        _load_delete_rule(settings.delete_if) if settings.delete_if else None,
    )


def _load_delete_rule(reference: str) -> Callable[[RunInfo], bool]:
    module, _, name = reference.rpartition(":")
    try:
        rule = pkgutil.resolve_name(f"{load_module(module).__name__}:{name}") if module else None
    except Exception as error:
        raise SettingsError(f"PERDURE_DELETE_IF {reference!r} cannot be loaded: {error}") from None
    # A coroutine object is truthy, so an async rule would delete every run.
    if not callable(rule) or inspect.iscoroutinefunction(rule):
        raise SettingsError(
            f"PERDURE_DELETE_IF must name a synchronous function as module:name, got {reference!r}"
        )
    return lambda run: rule(run) is True


def _check_queues(queues: Sequence[str]) -> tuple[str, ...]:
    names = (queues,) if isinstance(queues, str) else dict.fromkeys(queues)
    if not names:
        raise ValueError(f"queues must have at least one name, got {queues!r}")
    return tuple(check_name("a name in queues", name) for name in names)
