"""Archives and deletes closed runs according to the retention policy.

Every step is idempotent and safe under concurrency, and the coordinator does not remove a run that
is open or has undelivered outbox entries. Sweepers claim a sweep only to avoid duplicate work.
"""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from functools import partial

from perdure.shared.errors import WorkflowNotFound, WorkflowOpen
from perdure.shared.protocol.keys import ARCHIVE_HORIZON_FIELD, RETENTION_KEY
from perdure.shared.protocol.state import Run
from perdure.shared.protocol.value_types import OPEN_STATUSES, Status
from perdure.starter.records import RunInfo
from perdure.starter.retention.deletion import RunDeleter, archive_run
from perdure.starter.rpc.session import Session
from perdure.starter.visibility.listing import RunFilter, scan_runs

logger = logging.getLogger("perdure")

CLOSED_STATUSES = tuple(status for status in Status if status not in OPEN_STATUSES)
MAX_CONCURRENT_REMOVALS = 32
MIN_INTERVAL_MS = 1_000
MAX_INTERVAL_MS = 60_000

type RemoveFunction = Callable[[Run], Awaitable[None]]


@dataclass(frozen=True, slots=True)
class RetentionPolicy:
    """Ages are measured from a run's close time."""

    archive_after_ms: int | None = None
    delete_after_ms: int | None = None
    delete_if: Callable[[RunInfo], bool] | None = None

    @property
    def ages_ms(self) -> list[int]:
        return [age for age in (self.archive_after_ms, self.delete_after_ms) if age is not None]


class RetentionSweeper:
    def __init__(self, session: Session, policy: RetentionPolicy) -> None:
        self._session = session
        self._policy = policy
        self._now_ms = session.rpc_client.runtime.now_ms
        self._first_error: Exception | None = None
        half_age_ms = min(policy.ages_ms, default=2 * MAX_INTERVAL_MS) // 2
        self._interval_ms = min(max(half_age_ms, MIN_INTERVAL_MS), MAX_INTERVAL_MS)

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            started_s = loop.time()
            try:
                if await self._claim_sweep():
                    await self.sweep_once()
            except Exception as error:
                logger.error("the retention sweep failed and will be retried: %r", error)
            # After a long sweep, sleep equally long, so that sweeps take at most half the time.
            await asyncio.sleep(max(self._interval_ms / 1000, loop.time() - started_s))

    async def sweep_once(self) -> None:
        """An error in one run does not stop the sweep. The first error is raised at the end."""
        self._first_error = None
        async with RunDeleter(self._session) as self._deleter:
            await self._sweep_store(self._now_ms())
            archive, age_ms = self._session.run_repository.archive, self._policy.delete_after_ms
            if archive is not None and age_ms is not None:
                async for run in archive.iter_closed_before(self._now_ms() - age_ms):
                    with self._defer_errors():
                        await self._deleter.delete(run)
        if self._first_error is not None:
            raise self._first_error

    async def _sweep_store(self, now_ms: int) -> None:
        policy, semaphore = self._policy, asyncio.Semaphore(MAX_CONCURRENT_REMOVALS)
        # A run closes after it starts, so one that started after `until_ms` cannot be old enough.
        until_ms = None if policy.delete_if else now_ms - min(policy.ages_ms) + 1
        if policy.archive_after_ms is not None:
            await self._raise_archive_horizon(now_ms - policy.archive_after_ms)
        run_filter = RunFilter(CLOSED_STATUSES, until_ms=until_ms)
        async with asyncio.TaskGroup() as group:
            async for run in scan_runs(self._session.reader, run_filter, oldest_first=True):
                with self._defer_errors():
                    if remove := self._select_removal(run, now_ms - run.closed_ms):
                        await semaphore.acquire()
                        task = group.create_task(self._remove_run(run, remove))
                        task.add_done_callback(lambda _: semaphore.release())

    async def _raise_archive_horizon(self, time_ms: int) -> None:
        """Lets a listing of newer runs skip the archive."""
        store, field = self._session.reader.store, ARCHIVE_HORIZON_FIELD
        while int((horizon := (await store.catalog(RETENTION_KEY)).get(field)) or 0) < time_ms:
            await store.swap(RETENTION_KEY, field, horizon, b"%d" % time_ms)

    async def _claim_sweep(self) -> bool:
        store, now_ms = self._session.reader.store, self._now_ms()
        last_sweep = (await store.catalog(RETENTION_KEY)).get(RETENTION_KEY)
        if last_sweep is not None and abs(now_ms - int(last_sweep)) < self._interval_ms * 0.9:
            return False
        return await store.swap(RETENTION_KEY, RETENTION_KEY, last_sweep, b"%d" % now_ms)

    def _select_removal(self, run: Run, age_ms: int) -> RemoveFunction | None:
        policy = self._policy
        if run.workflow.domain is not None:  # an SWF domain has its own retention period
            return None
        if policy.delete_after_ms is not None and age_ms >= policy.delete_after_ms:
            return self._deleter.delete
        if policy.delete_if is not None and policy.delete_if(RunInfo.from_run(run)):
            return self._deleter.delete
        if policy.archive_after_ms is not None and age_ms >= policy.archive_after_ms:
            return partial(archive_run, self._session)
        return None

    async def _remove_run(self, run: Run, remove: RemoveFunction) -> None:
        with self._defer_errors():
            if not await self._has_open_parent(run):
                await remove(run)

    async def _has_open_parent(self, run: Run) -> bool:
        """An open parent may still look up its child by id, and relies on that id being in use."""
        if run.parent is None or run.continued_as is not None:
            return False
        parent = await self._session.reader.get_run(run.parent.workflow_id, run.parent.run_id)
        return parent is not None and parent.status in OPEN_STATUSES

    @contextlib.contextmanager
    def _defer_errors(self) -> Iterator[None]:
        try:
            yield
        except WorkflowOpen, WorkflowNotFound:
            pass  # the run has undelivered outbox entries, or another sweeper has removed it
        except Exception as error:
            if self._first_error is None:
                self._first_error = error
