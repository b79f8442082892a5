"""Streams events as they are committed."""

import asyncio
import contextlib
import re
from collections.abc import AsyncGenerator

from msgspec.structs import astuple

from perdure.shared.backoff import retry_with_backoff
from perdure.shared.errors import LimitExceeded, Unavailable
from perdure.shared.protocol import event_feed, keys
from perdure.shared.protocol.messages import EventsCommitted
from perdure.shared.protocol.value_types import OPEN_STATUSES
from perdure.starter.records import WatchEvent
from perdure.starter.rpc.rpc_client import NO_COORDINATOR
from perdure.starter.rpc.session import Session

MAX_BUFFERED_EVENTS = 200_000
FEED_PAGE_ENTRIES = 64


async def _resolve_position(
    session: Session, workflow_id: str, run_id: str | None, after: int | str, is_pinned: bool
) -> tuple[str | None, int]:
    """Returns the run id and the event id that `after` refers to."""
    runs = session.run_repository
    if isinstance(after, str) and (match := re.fullmatch(r"(.+):([0-9]{1,18})", after)):
        return match[1], int(match[2])
    if not isinstance(after, int) or after < 0:
        raise ValueError(f"after must be an event's cursor or an event id, got {after!r}")
    if run_id is None:
        latest = await runs.get_run(workflow_id)
        if after and latest.continued_from is not None:
            raise ValueError(
                f"after={after} is ambiguous, because workflow {workflow_id!r} has continued as "
                "new; pass the cursor of the last event received, or a run_id"
            )
        return latest.run_id, after
    if not (after or is_pinned):
        # The handle follows a retry of its run, and what remains after retention removed that run.
        run, latest = await runs.find_run(workflow_id, run_id), await runs.get_run(workflow_id)
        if run is None or (latest.forked_from and latest.start_request_id == run.start_request_id):
            return latest.run_id, 0
    return run_id, after


async def watch_workflow(
    session: Session, workflow_id: str, run_id: str | None, after: int | str, is_pinned: bool
) -> AsyncGenerator[WatchEvent]:
    pages = watch_pages(session, workflow_id, run_id, after, is_pinned)
    async with contextlib.aclosing(pages):
        async for page in pages:
            for event in page:
                yield event


async def watch_pages(
    session: Session, workflow_id: str, run_id: str | None, after: int | str, is_pinned: bool = True
) -> AsyncGenerator[list[WatchEvent]]:
    """Reads events from the store, so none is missed. A commit message only triggers a read."""
    run_id, after_id = await _resolve_position(session, workflow_id, run_id, after, is_pinned)
    committed = asyncio.Event()
    async with contextlib.AsyncExitStack() as stack:
        subscription = None
        while True:
            committed.clear()
            run = await session.run_repository.get_run(workflow_id, run_id)
            run_id = run.run_id
            async for page in session.iter_decoded_pages(run, after_id + 1):
                if page:
                    after_id = page[-1].id
                    yield [WatchEvent(workflow_id, run_id, event) for event in page]
            if run.continued_as is not None:
                run_id, after_id = run.continued_as, 0
            elif run.status not in OPEN_STATUSES:
                return
            elif subscription is None:
                subscription = session.rpc_client.subscribe(workflow_id, lambda _: committed.set())
                await stack.enter_async_context(subscription)
            else:
                await session.rpc_client.wait_for_commit(workflow_id, committed)


class _CommitBuffer:
    """Drops new commits while it is full. The watcher then reads them from the store."""

    def __init__(self) -> None:
        self._commits: list[EventsCommitted] = []
        self._event_count = 0
        self._has_commits = asyncio.Event()

    def put(self, commit: EventsCommitted) -> None:
        if self._event_count < MAX_BUFFERED_EVENTS:
            self._commits.append(commit)
            self._event_count += len(commit.events)
            self._has_commits.set()

    async def take_all(self, deadline_s: float) -> list[EventsCommitted]:
        """Waits for a commit until `deadline_s`, by the event loop's clock."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(deadline_s):
                await self._has_commits.wait()
        commits, self._commits, self._event_count = self._commits, [], 0
        self._has_commits.clear()
        return commits


async def watch_namespace(session: Session) -> AsyncGenerator[WatchEvent]:
    """Yields the events of each shard's feed in order: from messages, or else from the store."""
    buffer, loop, rpc_client = _CommitBuffer(), asyncio.get_running_loop(), session.rpc_client
    interval_s = rpc_client.runtime.timing.heartbeat_interval_s
    positions: dict[int, int] = {}  # by shard: the index of the next feed entry
    async with rpc_client.subscribe(None, buffer.put):
        stops = await retry_with_backoff(
            lambda: _read_feed_stops(session, Unavailable(NO_COORDINATOR)),
            Unavailable,
            initial_delay_s=0.01,
            max_delay_s=interval_s,
            timeout_s=rpc_client.timeout_s,
        )
        while True:
            # The messages of the entries before `stops` have one interval to arrive.
            deadline_s = loop.time() + interval_s
            while loop.time() < deadline_s:
                for commit in await buffer.take_all(deadline_s):
                    if (index := commit.feed_index) is None:  # it precedes the watch
                        continue
                    shard = keys.compute_shard_index(commit.workflow_id, len(stops))
                    if index < (position := positions.setdefault(shard, min(index, stops[shard]))):
                        continue
                    async for missed_event in _read_missed_events(session, shard, position, index):
                        yield missed_event
                    positions[shard] = index + 1
                    for event in await session.payload_processor.decode_payloads(commit.events):
                        yield WatchEvent(commit.workflow_id, commit.run_id, event)
            for shard, stop in enumerate(stops):
                position = positions.get(shard, stop)
                async for missed_event in _read_missed_events(session, shard, position, stop):
                    yield missed_event
                positions[shard] = max(position, stop)
            cause = f"no coordinator heard from it for {event_feed.LIFETIME_TICKS * interval_s:g} s"
            stops = await _read_feed_stops(session, _build_gap_error(cause))
            if any(stop < positions[shard] for shard, stop in enumerate(stops)):
                raise _build_gap_error("the store has rolled back")


async def _read_feed_stops(session: Session, error_if_missing: Exception) -> list[int]:
    """Returns the index after the last entry of each shard's feed."""
    shards = range(await session.reader.get_shard_count())
    feeds = await event_feed.read_feed_ranges(session.reader.store, shards)
    if not all(feeds):
        raise error_if_missing
    return [feed.stop for feed in feeds if feed]


async def _read_missed_events(
    session: Session, shard: int, start: int, stop: int
) -> AsyncGenerator[WatchEvent]:
    reader = session.reader
    for page_start in range(start, stop, FEED_PAGE_ENTRIES):
        page_stop = min(page_start + FEED_PAGE_ENTRIES, stop)
        entries = await event_feed.read_feed_entries(reader.store, shard, page_start, page_stop)
        if len(entries) < page_stop - page_start:
            raise _build_gap_error("it is too far behind, or was disconnected for too long")
        pages = await asyncio.gather(*(reader.get_events(*astuple(entry)) for entry in entries))
        for entry, events in zip(entries, pages, strict=True):
            if len(events) <= entry.last_event_id - entry.first_event_id:
                label = f"run {entry.run_id} of workflow {entry.workflow_id!r}"
                raise _build_gap_error(f"{label} was deleted or archived before it was read")
            for event in await session.payload_processor.decode_payloads(events):
                yield WatchEvent(entry.workflow_id, entry.run_id, event)


def _build_gap_error(cause: str) -> LimitExceeded:
    return LimitExceeded(f"the watcher may have missed events, because {cause}")
