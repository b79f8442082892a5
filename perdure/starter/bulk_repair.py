"""Applies one repair action to the runs of a plan, which is the list that a dry run returns."""

import asyncio
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from dataclasses import dataclass
from itertools import batched
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from perdure.shared.errors import PerdureError, Unavailable, WorkflowClosed
from perdure.shared.payloads.signature import Signature
from perdure.shared.protocol.state import PendingTask, Run
from perdure.shared.protocol.value_types import OPEN_STATUSES, RunRef, Status
from perdure.shared.storage.store_reader import StoreReader
from perdure.starter.handle import Handle
from perdure.starter.records import RepairResult
from perdure.starter.repair.planning import RETRYABLE_STATUSES, reject_if_schedule
from perdure.starter.rpc.outcomes import report_partial_effect
from perdure.starter.rpc.session import Session
from perdure.starter.starts import RESERVED_ID_PREFIX
from perdure.starter.visibility.listing import RunFilter, scan_runs

type Action = Literal["pause", "resume", "retry_now", "retry", "cancel", "terminate"]

MAX_CONCURRENT_REPAIRS = 64
STATUSES_BY_ACTION: dict[str, tuple[Status, ...]] = {
    "pause": (Status.RUNNING, Status.STUCK),
    "resume": (Status.PAUSED,),
    "retry_now": (Status.RUNNING, Status.STUCK),
    "retry": RETRYABLE_STATUSES,
    "cancel": tuple(sorted(OPEN_STATUSES)),
    "terminate": tuple(sorted(OPEN_STATUSES)),
}
NO_OP_NOTES = {
    "pause": "skipped: it is paused",
    "resume": "skipped: it is not paused",
    "retry_now": "skipped: no task is waiting to be retried",
    "cancel": "skipped: its cancellation was already requested",
}


async def _scan_with_successors(reader: StoreReader, run_filter: RunFilter) -> AsyncGenerator[Run]:
    """Omits the archive, which is read-only. May yield two runs of one workflow.

    Continue-as-new moves a workflow to the start of each index, so a scan can miss it. A second
    scan finds such successors, in the status indexes alone: an intersection could miss them again.
    """
    async with aclosing(scan_runs(reader, RunFilter())) as runs:
        newest_run = await anext(runs, None)
    async for run in scan_runs(reader, run_filter):
        yield run
    statuses = tuple(status for status in run_filter.statuses if status in OPEN_STATUSES)
    if newest_run and statuses and run_filter.until_ms is None and not run_filter.retrying:
        since_ms = max(newest_run.started_ms, run_filter.since_ms or 0)
        async for run in scan_runs(reader, RunFilter(statuses, since_ms=since_ms)):
            if run.continued_from and run_filter.matches(run):
                yield run


@dataclass(frozen=True)
class BulkRepair:
    session: Session
    action: Action
    dry_run: bool
    force: bool

    def __post_init__(self) -> None:
        if self.action not in STATUSES_BY_ACTION:
            names = ", ".join(STATUSES_BY_ACTION)
            raise ValueError(f"action must be one of {names}, got {self.action!r}")

    def get_default_statuses(self) -> tuple[Status, ...]:
        """A run that was stopped on purpose is retried only if the status filter selects it."""
        return (Status.FAILED,) if self.action == "retry" else STATUSES_BY_ACTION[self.action]

    async def build_plan(self, run_filter: RunFilter, limit: int | None) -> list[RepairResult]:
        entries: dict[str | tuple[str, str], RepairResult] = {}
        async with aclosing(_scan_with_successors(self.session.reader, run_filter)) as runs:
            while len(entries) != limit and (run := await anext(runs, None)) is not None:
                id, note = run.workflow_id, self._check_status(run.status) or f"would {self.action}"
                # Schedules are runs too, but only a type filter selects them.
                if run_filter.type or not id.startswith(RESERVED_ID_PREFIX):
                    key = id if run.status in OPEN_STATUSES else (id, run.run_id)
                    entries[key] = RepairResult(id, run.run_id, False, note)
        return list(entries.values())

    async def apply_plan(self, plan: Iterable[RepairResult]) -> list[RepairResult]:
        pending, results = self._validate_plan(plan), []
        with report_partial_effect("some runs may have been repaired", lambda: not self.dry_run):
            # Retrying a parent also retries its children, so runs without a parent go first.
            for defer_children in True, False:
                batches, pending = batched(pending, MAX_CONCURRENT_REPAIRS, strict=False), []
                for batch in batches:
                    calls = (self._repair_run(entry, defer_children) for entry in batch)
                    for entry, note in zip(batch, await asyncio.gather(*calls), strict=True):
                        if note is None:
                            pending.append(entry)
                        else:
                            results.append(replace(entry, done=note == "done", note=note))
        return results

    def _validate_plan(self, plan: Iterable[RepairResult]) -> list[RepairResult]:
        """Also accepts the entries as JSON objects. Drops duplicates."""
        try:
            entries = msgspec.convert(list(plan), list[RepairResult])
        except (msgspec.ValidationError, TypeError) as error:
            raise ValueError(f"plan must be the results of a dry run: {error}") from None
        for entry in entries:
            if entry.note.partition(":")[0] not in (f"would {self.action}", "skipped", "refused"):
                message = f"plan is not from a dry run of {self.action}"
                raise ValueError(f"{message}: the note of {entry.id!r} is {entry.note!r}")
        return list({(entry.id, entry.run_id): entry for entry in entries}.values())

    async def _repair_run(self, entry: RepairResult, defer_children: bool) -> str | None:
        """Returns the result's note, or None if the run is deferred."""
        if not entry.note.startswith("would"):
            return entry.note
        run = await self.session.reader.get_run(entry.id)
        if run is None:
            return "skipped: it was deleted or archived"
        if run.parent and defer_children:
            return None
        if run.run_id != entry.run_id and not await self._continues_run(run, entry.run_id):
            is_retry = run.forked_from == RunRef(entry.id, entry.run_id)
            return (
                "skipped: it was already retried"
                if is_retry
                else "skipped: it is not the latest run"
            )
        try:
            return self._check_status(run.status) or await self._apply_action(run)
        except WorkflowClosed:
            return "skipped: it has closed"
        except Unavailable:
            raise
        except PerdureError as error:
            return f"refused: {error}"

    async def _continues_run(self, run: Run, earlier_run_id: str) -> bool:
        earlier_run = await self.session.run_repository.find_run(run.workflow_id, earlier_run_id)
        if earlier_run is None or earlier_run.continued_as is None:
            return False
        return earlier_run.start_request_id == run.start_request_id

    def _check_status(self, status: Status) -> str | None:
        return None if status in STATUSES_BY_ACTION[self.action] else f"skipped: it is {status}"

    async def _apply_action(self, run: Run) -> str:
        """The run may continue as new at any time, so the coordinator matches its chain id."""
        id, signature = run.workflow_id, Signature.create_untyped(run.workflow_id)
        handle: Handle[Any] = Handle(
            self.session, id, signature, run.run_id, pinned=True, chain_id=run.start_request_id
        )
        if self.dry_run:
            is_no_op = await self._predict_no_op(handle, run)
        else:
            options = {"force": self.force} if self.action == "retry" else {}
            is_no_op = await getattr(handle, self.action)(**options) is False
        if is_no_op:
            return NO_OP_NOTES[self.action]
        return f"would {self.action}" if self.dry_run else "done"

    async def _predict_no_op(self, handle: Handle[Any], run: Run) -> bool:
        """Raises if the action would be refused."""
        match self.action:
            case "retry":
                await handle.check_retry(force=self.force)
            case "pause":
                reject_if_schedule(run.workflow_id, "paused")
            case "cancel":
                return run.cancel_requested
            case "retry_now":
                _, items = await self.session.reader.get_state(run.workflow_id)
                return not any(
                    isinstance(item, PendingTask) and item.is_in_backoff for item in items
                )
        return False
