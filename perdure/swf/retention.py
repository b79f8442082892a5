"""Deletes closed runs that are older than their domain's retention period.

Every endpoint does this: a deletion is idempotent, and an empty sweep costs one read per domain.
"""

import asyncio
import contextlib
import logging

from perdure.shared.errors import WorkflowNotFound, WorkflowOpen
from perdure.shared.protocol import keys
from perdure.shared.protocol.state import Run
from perdure.starter.retention.deletion import RunDeleter
from perdure.swf.context import Context
from perdure.swf.domains import get_retention_days
from perdure.swf.visibility import IndexRange, scan_runs

logger = logging.getLogger("perdure")

DAY_MS = 86_400_000
SWEEP_INTERVAL_S = 10
MIN_RETENTION_MS = 10_000  # lets a client that polls a run read its outcome, even with 0 days


async def run_retention_sweeper(context: Context) -> None:
    while True:
        await asyncio.sleep(SWEEP_INTERVAL_S)
        try:
            await delete_expired_runs(context, context.session.rpc_client.runtime.now_ms())
        except Exception as error:
            logger.error("the SWF retention sweep failed, and will be retried: %r", error)


async def delete_expired_runs(context: Context, now_ms: int) -> None:
    async def delete_run(deletion: RunDeleter, run: Run) -> None:
        with contextlib.suppress(WorkflowOpen, WorkflowNotFound):  # left for the next sweep
            await deletion.delete(run)

    for domain in await context.domains.list_records():
        cutoff_ms = max(0, now_ms - max(get_retention_days(domain) * DAY_MS, MIN_RETENTION_MS))
        expired = IndexRange(domain["name"], "closing", b"0", keys.encode_time_prefix(cutoff_ms))
        async for runs in scan_runs(context.reader, expired):
            async with RunDeleter(context.session) as deletion, asyncio.TaskGroup() as group:
                for run in runs:
                    group.create_task(delete_run(deletion, run))
