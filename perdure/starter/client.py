"""The client: starts workflows, finds runs, and reports on workers and queues."""

import builtins
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack, overload

from perdure.shared.definitions import (
    ActivityDefinition,
    Startable,
    WorkflowClass,
    WorkflowFunction,
    resolve_workflow,
)
from perdure.shared.errors import Failure
from perdure.shared.interception import BaseInterceptor
from perdure.shared.payloads.codec import encode
from perdure.shared.payloads.failures import encode_failure
from perdure.shared.payloads.payload_processor import PayloadProcessor
from perdure.shared.payloads.signature import Signature
from perdure.shared.protocol.limits import check_name
from perdure.shared.protocol.requests import Reply, ReportActivity
from perdure.shared.protocol.task_tokens import decode_token
from perdure.shared.protocol.value_types import FailureInfo
from perdure.shared.runtime import Runtime
from perdure.shared.storage.store_reader import StoreReader, read_store_metadata
from perdure.shared.store import Store
from perdure.shared.transport import Transport
from perdure.starter.bulk_repair import Action, BulkRepair
from perdure.starter.handle import Handle
from perdure.starter.records import (
    BuildInfo,
    Page,
    QueueInfo,
    RepairResult,
    RunInfo,
    WatchEvent,
    WorkerInfo,
)
from perdure.starter.result_checks import validate_result
from perdure.starter.rpc.rpc_client import DEFAULT_TIMEOUT_S, RpcClient
from perdure.starter.rpc.session import Session
from perdure.starter.starts import StartOptions, WorkflowStarter
from perdure.starter.storage.archive import Archive
from perdure.starter.storage.retrying_store import RetryingStore
from perdure.starter.storage.run_repository import RunRepository
from perdure.starter.visibility.builds import list_builds
from perdure.starter.visibility.cluster_status import ClusterStatus
from perdure.starter.visibility.listing import (
    build_run_filter,
    count_runs,
    read_page,
    scan_all_runs,
)
from perdure.starter.visibility.watch import watch_namespace
from perdure.starter.visibility.workflow_types import WorkflowTypeCatalog

if TYPE_CHECKING:
    from perdure.starter.schedules import Schedules

UNUSED_NAMESPACE_TIMEOUT_S = 10.0
MAX_PAGE_RUNS = 10_000


class Filters(TypedDict, total=False):
    status: str | Iterable[str] | None  # any of these
    type: str | None
    tags: Iterable[str]  # all of these
    since: datetime | None  # started at or after
    until: datetime | None  # started before
    where: str | None  # an expression over attributes
    id_prefix: str | None
    id_contains: str | None
    retrying: bool  # only runs with an open activity of which an attempt has failed


def _check_limit(limit: int | None) -> int | None:
    if limit is not None and limit < 0:
        raise ValueError(f"limit must not be negative, got {limit}")
    return limit


class Client:
    """Created by `perdure.connect` and `perdure.embedded`, and bound to their event loop."""

    def __init__(
        self,
        store: Store,
        transport: Transport | RpcClient,
        runtime: Runtime,
        *,
        payload_processor: PayloadProcessor,
        archive: Archive | None = None,
        timeout_s: float = DEFAULT_TIMEOUT_S,
        interceptors: Iterable[BaseInterceptor] = (),
    ) -> None:
        if not isinstance(transport, RpcClient):
            transport = RpcClient(transport, runtime, timeout_s=timeout_s)
        self.rpc_client = transport
        self.store: Store = RetryingStore(store, self.rpc_client.timeout_s)
        self.reader = StoreReader(self.store)
        self.payload_processor = payload_processor
        run_repository = RunRepository(self.reader, archive)
        self.session = Session(self.rpc_client, run_repository, payload_processor, interceptors)
        self.type_catalog = WorkflowTypeCatalog(self.store, self.rpc_client)
        self.starter = WorkflowStarter(self.session, self.type_catalog)

    async def open(self) -> None:
        if await read_store_metadata(self.store) is None:
            # No coordinator has ever run here, so a missing one is a setup error, not an outage.
            self.rpc_client.discovery_timeout_s = UNUSED_NAMESPACE_TIMEOUT_S
        await self.type_catalog.reload_entries()
        await self.rpc_client.open()

    async def close(self) -> None:
        await self.rpc_client.close()
        await self.store.close()

    @overload
    async def start[*Ts, R, U = Any](
        self, workflow: WorkflowClass[*Ts, R], /, *args: *Ts, **options: Unpack[StartOptions[U]]
    ) -> Handle[R, U]: ...
    @overload
    async def start[*Ts, R, U = Any](
        self, workflow: WorkflowFunction[*Ts, R], /, *args: *Ts, **options: Unpack[StartOptions[U]]
    ) -> Handle[R, U]: ...
    @overload
    async def start[R, U = Any](
        self, workflow: Startable[R], /, **options: Unpack[StartOptions[U]]
    ) -> Handle[R, U]: ...
    @overload
    async def start[U = Any](
        self, workflow: str, /, *args: Any, **options: Unpack[StartOptions[U]]
    ) -> Handle[Any, U]: ...
    async def start(  # type: ignore[misc]
        self, workflow: Any, /, *args: Any, **options: Unpack[StartOptions]
    ) -> Handle[Any]:
        """Returns once the start is stored. An activity is started as a standalone task."""
        handle: Handle[Any] = await self.starter.start(workflow, args, options, wait=False)
        return handle

    @overload
    async def run[*Ts, R](
        self, workflow: WorkflowClass[*Ts, R], /, *args: *Ts, **options: Unpack[StartOptions]
    ) -> R: ...
    @overload
    async def run[*Ts, R](
        self, workflow: WorkflowFunction[*Ts, R], /, *args: *Ts, **options: Unpack[StartOptions]
    ) -> R: ...
    @overload
    async def run[R](self, workflow: Startable[R], /, **options: Unpack[StartOptions]) -> R: ...
    @overload
    async def run(self, workflow: str, /, *args: Any, **options: Unpack[StartOptions]) -> Any: ...
    async def run(self, workflow: Any, /, *args: Any, **options: Unpack[StartOptions]) -> Any:  # type: ignore[misc]
        """Starts the workflow and waits for its result."""
        return await self.starter.start(workflow, args, options, wait=True)

    @overload
    def handle[*Ts, R](
        self, id: str, *, workflow: WorkflowClass[*Ts, R], run_id: str | None = None
    ) -> Handle[R]: ...
    @overload
    def handle[*Ts, R](
        self, id: str, *, workflow: WorkflowFunction[*Ts, R], run_id: str | None = None
    ) -> Handle[R]: ...
    @overload
    def handle(
        self, id: str, *, workflow: str | None = None, run_id: str | None = None
    ) -> Handle[Any]: ...
    def handle(self, id: str, *, workflow: Any = None, run_id: str | None = None) -> Handle[Any]:
        """`workflow` supplies the result's type. Without it, results are plain JSON values."""
        if workflow is None:
            signature = Signature.create_untyped(id)
        elif isinstance(workflow, ActivityDefinition):
            signature = workflow.signature
        else:
            signature = resolve_workflow(workflow).signature
        if run_id is not None:
            check_name("run_id", run_id)
        return Handle(self.session, id, signature, run_id, pinned=True)

    async def list(
        self, *, limit: int | None = None, **filters: Unpack[Filters]
    ) -> AsyncGenerator[RunInfo]:
        """Yields the matching runs, archived ones included, newest first."""
        _check_limit(limit)
        run_count, repository = 0, self.session.run_repository
        async with aclosing(scan_all_runs(repository, build_run_filter(**filters))) as runs:
            while run_count != limit and (run := await anext(runs, None)) is not None:
                run_count += 1
                yield RunInfo.from_run(run)

    async def list_page(
        self, *, limit: int = 100, cursor: str | None = None, **filters: Unpack[Filters]
    ) -> Page:
        """Returns one page of `list`. For the next page, pass its `cursor` and the same filters.

        A page of a search that examines many runs may be short, or empty, and still have a cursor.
        """
        if not 1 <= limit <= MAX_PAGE_RUNS:
            raise ValueError(f"limit must be from 1 to {MAX_PAGE_RUNS:,}, got {limit:,}")
        run_filter = build_run_filter(**filters)
        return await read_page(self.session.run_repository, run_filter, cursor, limit)

    async def count(self, **filters: Unpack[Filters]) -> int:
        """Returns how many runs `list` would yield."""
        return await count_runs(self.session.run_repository, build_run_filter(**filters))

    async def repair(
        self,
        action: Action,
        *,
        limit: int | None = None,
        dry_run: bool = False,
        force: bool = False,
        plan: Iterable[RepairResult] | None = None,
        **filters: Unpack[Filters],
    ) -> builtins.list[RepairResult]:
        """Applies `action` to each matching run, and returns one result per run.

        `plan` is the result of a dry run. It replaces the filters, so that no other run is changed.
        """
        repair = BulkRepair(self.session, action, dry_run, force)
        if plan is None:
            filters["status"] = filters.get("status") or repair.get_default_statuses()
            plan = await repair.build_plan(build_run_filter(**filters), _check_limit(limit))
        elif limit is not None or any(filters.values()):
            raise ValueError(
                "plan selects the runs, so it cannot be combined with a filter or limit"
            )
        return await repair.apply_plan(plan)

    def watch(self, id: str | None = None, *, after: int | str = 0) -> AsyncGenerator[WatchEvent]:
        """Is `handle(id).watch(after)`. Without `id`, yields the new events of the namespace."""
        if id is not None:
            return self.handle(id).watch(after)
        if after:
            raise ValueError(f"after={after!r} requires the id of a workflow")
        return watch_namespace(self.session)

    async def workers(self) -> builtins.list[WorkerInfo]:
        """Returns the live deciders and workers, with their routes."""
        return ClusterStatus(await self.rpc_client.request_status()).list_workers()

    async def queues(self) -> builtins.list[QueueInfo]:
        """Returns each route that has queued or running tasks."""
        return ClusterStatus(await self.rpc_client.request_status()).list_queues()

    async def list_builds(self) -> builtins.list[BuildInfo]:
        """Returns the builds that are live or that an open run needs, newest first."""
        return await list_builds(self.session)

    async def workflow_types(self) -> builtins.list[str]:
        await self.type_catalog.reload_entries()
        return self.type_catalog.list_names()

    @cached_property
    def schedules(self) -> Schedules:
        from perdure.starter.schedules import Schedules  # lazy, for start-up time

        return Schedules(self.session, self.starter)

    async def complete_activity(self, token: str, result: Any = None) -> None:
        """Raises `PayloadError` if `result` violates the return type. `token` then stays valid."""
        await self._send_report(token, "completed", result)

    async def fail_activity(self, token: str, error: BaseException | str) -> None:
        """Fails the attempt. A `Failure` or a string is final; other exceptions are retried."""
        failure = encode_failure(Failure(error) if isinstance(error, str) else error)
        await self._send_report(token, "failed", None, failure)

    async def heartbeat_activity(self, token: str, details: Any = None) -> bool:
        """Raises `StaleToken` if the activity is cancelled. In an SWF run, returns True instead."""
        return (await self._send_report(token, "heartbeat", details)).cancel_requested

    async def _send_report(
        self,
        token: str,
        report: Literal["completed", "failed", "heartbeat"],
        value: Any,
        failure: FailureInfo | None = None,
    ) -> Reply:
        task_token, payload = decode_token(token), None
        if value is not None or report == "completed":
            label = "the activity's result" if report == "completed" else "the heartbeat"
            payload = self.payload_processor.check_size(encode(value, Any, label), label)
            if report == "completed":
                payload = await validate_result(self.session, task_token, payload, label)
        request_id = self.rpc_client.generate_id()
        return await self.session.send_or_raise(
            ReportActivity(request_id, task_token.workflow_id, task_token, report, payload, failure)
        )
