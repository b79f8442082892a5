"""`client.schedules`. A schedule is a workflow, so its operations are starts, updates, queries."""

import asyncio
import builtins
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from itertools import batched, islice
from typing import Any, Literal, TypedDict, Unpack

import msgspec

from perdure.shared.definitions import Duration, check_priority, prepare_start, to_ms
from perdure.shared.errors import AlreadyStarted, LimitExceeded, WorkflowClosed, WorkflowNotFound
from perdure.shared.payloads.codec import decode
from perdure.shared.payloads.signature import Signature
from perdure.shared.protocol.events import WorkflowExecutionStarted
from perdure.shared.protocol.limits import check_name, check_tags
from perdure.shared.protocol.state import Run
from perdure.shared.protocol.value_types import OPEN_STATUSES, Status
from perdure.shared.schedules import fire_times, records
from perdure.shared.schedules.records import ID_PREFIX, MAX_PENDING_FIRINGS, Schedule, ScheduleInfo
from perdure.shared.storage.object_storage import MAX_THREADS
from perdure.starter.handle import Handle
from perdure.starter.records import to_datetime
from perdure.starter.rpc.session import Session
from perdure.starter.starts import RESERVED_ID_PREFIX, StartOptions, WorkflowStarter
from perdure.starter.visibility.cluster_status import ClusterStatus
from perdure.starter.visibility.listing import RunFilter, scan_runs

UPCOMING_COUNT = 5


class ScheduleOptions(TypedDict, total=False):
    cron: str
    every: Duration
    timezone: str
    start: datetime | None
    end: datetime | None
    overlap: records.OverlapPolicy
    missed: records.MissedPolicy
    grace: Duration
    queue: str
    timeout: Duration | None
    priority: int
    tags: Iterable[str]


class Schedules:
    """A naive time is in the schedule's time zone. An unknown name raises `WorkflowNotFound`."""

    def __init__(self, session: Session, starter: WorkflowStarter) -> None:
        self._session = session
        self._starter = starter

    async def create(
        self,
        name: str,
        workflow: object,
        *args: object,
        paused: bool = False,
        if_exists: Literal["fail", "update"] = "fail",
        **options: Unpack[ScheduleOptions],
    ) -> None:
        """With "update", replaces an existing definition, and keeps its state, paused or not."""
        if if_exists not in ("fail", "update"):
            raise ValueError(f"if_exists must be 'fail' or 'update', got {if_exists!r}")
        check_name("schedule name", name, records.MAX_NAME_LENGTH)
        if name.startswith((RESERVED_ID_PREFIX, "\0")):
            raise ValueError(f"name {name!r} must not start with {RESERVED_ID_PREFIX!r} or NUL")
        _apply_options(Schedule(name, ""), options)  # fails fast: resolving the workflow can wait
        target = await self._resolve_target(workflow, args)
        schedule = _apply_options(Schedule(name, **target), options)
        state = msgspec.to_builtins(records.State(schedule, cursor=self._get_time(), paused=paused))
        start_options = StartOptions(id=ID_PREFIX + name, if_exists="rerun", queue=schedule.queue)
        while True:
            try:
                await self._starter.start(
                    records.WORKFLOW_TYPE, (state,), start_options, wait=False
                )
                return
            except AlreadyStarted:
                if if_exists == "fail":
                    raise AlreadyStarted(f"schedule {name!r} already exists") from None
            with suppress(WorkflowNotFound):  # deleted since the start was rejected
                current, fields = await self._read_state(name), msgspec.to_builtins(schedule)
                if current.schedule == schedule:
                    return
                if await self._send_update(name, "replace", current.revision, fields):
                    return

    async def update(
        self, name: str, workflow: object = None, *args: object, **options: Unpack[ScheduleOptions]
    ) -> None:
        """Changes only the options that are passed. `workflow` or `args` replaces all arguments."""
        target = {} if workflow is None else await self._resolve_target(workflow, args)
        while True:
            state = await self._read_state(name)
            overrides = target
            if args and not target:
                resolved = await self._resolve_target(state.schedule.workflow, args)
                overrides = {"input": resolved["input"]}
            elif target and target["workflow"] == state.schedule.workflow:
                # New arguments for the same workflow keep its queue, timeout and priority.
                overrides = {"input": target["input"], "version": target["version"]}
            schedule = _apply_options(msgspec.structs.replace(state.schedule, **overrides), options)
            fields = msgspec.to_builtins(schedule)
            if await self._send_update(name, "replace", state.revision, fields):
                return

    async def describe(self, name: str) -> ScheduleInfo:
        return await self._describe(name, await self._read_cluster_status())

    async def _describe(self, name: str, cluster: ClusterStatus) -> ScheduleInfo:
        run, blocked = await self._get_open_run(name), None
        if not cluster.responses:
            blocked = "no coordinator is running"
        elif not cluster.count_members(run.get_route()):
            blocked = f"no decider serves queue {run.workflow.queue}"
        elif run.status is not Status.RUNNING:
            blocked = f"its workflow is {run.status}"
        state = await (self._read_initial_state(run) if blocked else self._query_state(name))
        times = () if state.paused else fire_times.iter_after(state.schedule, self._get_time())
        zone = fire_times.load_zone(state.schedule.timezone)
        return ScheduleInfo(
            schedule=state.schedule,
            paused=state.paused,
            upcoming=[time.astimezone(zone) for time in islice(times, UPCOMING_COUNT)],
            waiting=len(state.queued) + len(state.backlog),
            running=state.running,
            recent=state.recent,
            started=state.started,
            skipped=state.skipped,
            blocked=blocked,
        )

    async def list(self) -> AsyncIterator[ScheduleInfo]:
        """Yields the schedules in order of name."""
        run_filter = RunFilter(tuple(sorted(OPEN_STATUSES)), records.WORKFLOW_TYPE)
        runs = scan_runs(self._session.reader, run_filter)
        workflow_ids = sorted({run.workflow_id async for run in runs})
        if not workflow_ids:
            return
        cluster = await self._read_cluster_status()
        for workflow_id in workflow_ids:
            with suppress(WorkflowNotFound):  # deleted since the scan
                yield await self._describe(workflow_id.removeprefix(ID_PREFIX), cluster)

    async def pause(self, name: str) -> None:
        await self._send_update(name, "set_paused", True)

    async def resume(self, name: str) -> None:
        await self._send_update(name, "set_paused", False)

    async def trigger(self, name: str, *, force: bool = False) -> str:
        """Starts a run now and returns its id. `force` overrides the overlap policy."""
        return str(await self._send_update(name, "trigger", force))

    async def backfill(self, name: str, first: datetime, last: datetime) -> builtins.list[str]:
        """Queues the firings from `first` to `last` inclusive, and returns their workflow ids."""
        schedule = (await self._read_state(name)).schedule
        first, last = (_to_utc(time, schedule.timezone) for time in (first, last))
        if last < first:
            raise ValueError(f"last ({last}) must not be before first ({first})")
        times = [*islice(fire_times.iter_between(schedule, first, last), MAX_PENDING_FIRINGS + 1)]
        if len(times) > MAX_PENDING_FIRINGS:
            raise LimitExceeded(f"{first} to {last} has over {MAX_PENDING_FIRINGS:,} firings")
        ids = [records.build_firing_id(name, time) for time in times]
        if archive := self._session.run_repository.archive:  # the coordinator reads only the store
            runs = []
            for batch in batched(ids, MAX_THREADS, strict=False):
                runs += await asyncio.gather(*map(archive.find_run, batch))
            times = [time for time, run in zip(times, runs, strict=True) if run is None]
        await self._send_update(name, "backfill", msgspec.to_builtins(times))
        return ids

    async def delete(self, name: str) -> None:
        """Does not affect the runs that the schedule has started."""
        with self._open_handle(name) as handle:
            await handle.terminate("the schedule was deleted")

    def _get_time(self) -> datetime:
        return to_datetime(self._session.rpc_client.runtime.now_ms())

    @contextmanager
    def _open_handle(self, name: str) -> Iterator[Handle[Any]]:
        """Reports a missing or closed workflow as a missing schedule."""
        try:
            yield Handle(self._session, ID_PREFIX + name, Signature.create_untyped(name))
        except WorkflowNotFound, WorkflowClosed:
            raise WorkflowNotFound(f"there is no schedule {name!r}") from None

    async def _send_update(self, name: str, handler_name: str, *args: object) -> Any:
        with self._open_handle(name) as handle:
            return await handle.update(handler_name, *args)

    async def _get_open_run(self, name: str) -> Run:
        with self._open_handle(name) as handle:
            run = await self._session.reader.get_run(handle.id)
            if run is None or run.status not in OPEN_STATUSES:
                raise WorkflowNotFound(handle.id)
            return run

    async def _read_cluster_status(self) -> ClusterStatus:
        return ClusterStatus(await self._session.rpc_client.request_status(optional=True))

    async def _read_state(self, name: str) -> records.State:
        await self._get_open_run(name)  # a closed run still serves queries
        return await self._query_state(name)

    async def _query_state(self, name: str) -> records.State:
        with self._open_handle(name) as handle:
            return msgspec.convert(await handle.query("snapshot"), records.State)

    async def _read_initial_state(self, run: Run) -> records.State:
        """Needs no decider. The definition is current, since each change continues as new."""
        [[started]] = [page async for page in self._session.iter_decoded_pages(run, 1, 1)]
        assert isinstance(started, WorkflowExecutionStarted)
        return msgspec.convert(decode(started.input)[0], records.State)

    async def _resolve_target(self, workflow: object, args: tuple[object, ...]) -> dict[str, Any]:
        """Returns the `Schedule` fields for `workflow`, validated now and not at each firing."""
        self._starter.check_workflow(workflow)
        definition, args = prepare_start(workflow, args)
        spec, payload = definition.spec, definition.signature.encode_arguments(args)
        if definition.function is None:
            spec = await self._starter.load_spec(spec.name, payload)
        else:
            await self._starter.type_catalog.wait_for_type(spec.name)
            await self._session.signatures.register_signature(definition)
        return {
            "workflow": spec.name,
            "version": spec.version,
            "input": payload,
            "queue": spec.queue,
            "timeout": timedelta(milliseconds=spec.timeout_ms) if spec.timeout_ms else None,
            "priority": spec.priority,
        }


def _to_utc(time: datetime, timezone: str) -> datetime:
    try:
        return time.replace(tzinfo=time.tzinfo or fire_times.load_zone(timezone)).astimezone(UTC)
    except OverflowError:
        raise ValueError(f"time {time} is out of range in UTC") from None


def _apply_options(schedule: Schedule, options: ScheduleOptions) -> Schedule:
    """Returns a validated copy of `schedule` with `options` applied."""
    if unknown_names := options.keys() - ScheduleOptions.__optional_keys__:
        raise TypeError(f"a schedule has no option {min(unknown_names)!r}")
    if (tags := options.get("tags")) is not None:
        options["tags"] = check_tags(tags)  # kept, because an iterator can be read only once
    fields = msgspec.structs.asdict(schedule)
    if "cron" in options or "every" in options:
        fields |= {"cron": None, "every": None}
    fields |= options
    for name in "every", "grace", "timeout":
        if fields[name] is not None:
            fields[name] = timedelta(milliseconds=to_ms(name, fields[name], allow_zero=False))
    try:
        schedule = msgspec.convert(fields, Schedule)
    except msgspec.ValidationError as error:
        raise ValueError(f"invalid schedule: {error}") from None
    bounds = {
        name: _to_utc(time, schedule.timezone).replace(microsecond=0)
        for name, time in (("start", schedule.start), ("end", schedule.end))
        if time is not None
    }
    schedule = msgspec.structs.replace(schedule, **bounds)
    fire_times.validate_timing(schedule)
    check_name("queue", schedule.queue)
    check_priority(schedule.priority)
    check_tags((records.TAG_PREFIX + schedule.name, *schedule.tags))  # all tags of a scheduled run
    return schedule
