"""Removes closed runs from the store, either into the archive or permanently."""

import contextlib
from collections import defaultdict
from collections.abc import Awaitable, Callable
from itertools import count
from typing import Self

from perdure.shared.backoff import retry_with_backoff
from perdure.shared.errors import WorkflowNotFound, WorkflowOpen
from perdure.shared.payloads.payload_processor import find_blob_references
from perdure.shared.protocol import events
from perdure.shared.protocol.requests import DeleteRun, ErrorCode
from perdure.shared.protocol.state import Run
from perdure.shared.protocol.value_types import OPEN_STATUSES
from perdure.shared.storage.compressed_events import COMPRESSED_EVENTS_FORMAT
from perdure.starter.rpc.outcomes import build_rejection_error, report_partial_effect
from perdure.starter.rpc.session import Session

MAX_OUTBOX_RETRIES = 20
OUTBOX_RETRY_DELAY_S = 0.1


async def archive_run(session: Session, run: Run) -> None:
    archive = session.run_repository.archive
    assert archive is not None
    pages = session.reader.iter_history_pages(run.workflow_id, run.run_id, 1, run.last_event_id)
    compress = await session.reader.has_format(COMPRESSED_EVENTS_FORMAT)
    max_entry_bytes = max((s.max_entry_bytes for s in (run.streams or {}).values()), default=1)
    logs = (
        (key, session.run_repository.iter_log_pages(run, key, 0, length, max_entry_bytes))
        for key, length in run.list_stream_logs()
    )
    if await archive.put(run, pages, logs, compress=compress):
        request_ids, _ = await _collect_references(session, run)
        await _remove_from_store(session, run, request_ids)


class RunDeleter:
    """Deletes runs from the store and the archive. On exit, deletes their unreferenced blobs."""

    def __init__(self, session: Session) -> None:
        self.has_deleted = False
        self._session = session
        self._blobs: defaultdict[str, set[str]] = defaultdict(set)  # by workflow id

    async def delete(self, run: Run) -> None:
        session = self._session
        try:
            request_ids, blobs = await _collect_references(session, run)
        except WorkflowNotFound:  # a delayed duplicate of an earlier request has deleted it
            return
        if blobs:
            self._blobs[run.workflow_id] |= blobs
        if await session.reader.get_run(run.workflow_id, run.run_id):
            await _remove_from_store(session, run, request_ids)
        self.has_deleted = True
        if session.run_repository.archive is not None:
            await session.run_repository.archive.remove(run)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        # Equal payloads share a blob across all runs of one workflow id.
        for workflow_id, blobs in self._blobs.items():
            for run in await self._session.run_repository.list_runs(workflow_id):
                with contextlib.suppress(WorkflowNotFound):
                    blobs -= (await _collect_references(self._session, run))[1]
            await self._session.payload_processor.release_blobs(workflow_id, blobs)


async def delete_workflow(session: Session, last_run: Run) -> None:
    """Deletes the closed `last_run` and the runs that it continued from."""
    if last_run.status in OPEN_STATUSES:
        raise WorkflowOpen(f"workflow {last_run.workflow_id!r} is {last_run.status}; end it first")
    earlier_runs = {
        run.run_id: run
        for run in await session.run_repository.list_runs(last_run.workflow_id)
        if last_run.continued_as is None
        and run.start_request_id == last_run.start_request_id
        and run.continued_as
    }

    async def check_pending_items() -> None:
        latest_run, items = await session.reader.get_state(last_run.workflow_id)
        if items and latest_run is not None and latest_run.run_id == last_run.run_id:
            reason = f"{len(items)} pending items are not yet acknowledged; retry later"
            raise WorkflowOpen(f"cannot delete workflow {last_run.workflow_id!r}: {reason}")

    await _retry_while_open(check_pending_items)  # so that a rejection precedes every deletion
    deleter = RunDeleter(session)
    with report_partial_effect("the workflow was partly deleted", lambda: deleter.has_deleted):
        async with deleter:
            for run in earlier_runs.values():
                await deleter.delete(run)
            await _retry_while_open(lambda: deleter.delete(last_run))


async def _retry_while_open(call: Callable[[], Awaitable[None]]) -> None:
    """A run that has closed cannot be deleted until its outbox is delivered."""
    retry_numbers = count(1)

    def limit_retries(error: WorkflowOpen) -> None:
        if next(retry_numbers) > MAX_OUTBOX_RETRIES:
            raise error

    await retry_with_backoff(
        call,
        WorkflowOpen,
        initial_delay_s=OUTBOX_RETRY_DELAY_S,
        max_delay_s=OUTBOX_RETRY_DELAY_S,
        on_retry=limit_retries,
    )


async def _collect_references(session: Session, run: Run) -> tuple[list[str], set[str]]:
    """Returns the request ids of the run's signals and updates, and its blob references."""
    request_ids: list[str] = []
    blobs: set[str] = set()
    async for page in session.run_repository.iter_history_pages(run):
        request_ids += filter(None, map(_get_request_id, page))
        if not session.payload_processor.is_passthrough:
            blobs |= find_blob_references(page)
    if run.streams and not session.payload_processor.is_passthrough:
        for name, stream in run.streams.items():
            pages = session.run_repository.iter_stream_entries(run, name, 0, stream.entry_count)
            async for entries in pages:
                blobs |= find_blob_references(entries)
    return request_ids, blobs


def _get_request_id(event: events.AnyEvent) -> str | None:
    if isinstance(event, events.WorkflowExecutionSignaled):
        return event.request_id
    return event.update_id if isinstance(event, events.WorkflowUpdateAccepted) else None


async def _remove_from_store(session: Session, run: Run, request_ids: list[str]) -> None:
    request = DeleteRun(session.generate_id(), run.workflow_id, run.run_id, tuple(request_ids))
    reply = await session.rpc_client.send_request(request)
    # NOT_FOUND means that another sweeper, or a duplicate of this request, has removed the run.
    if reply.error_code not in (None, ErrorCode.NOT_FOUND):
        raise build_rejection_error(run.workflow_id, reply)
