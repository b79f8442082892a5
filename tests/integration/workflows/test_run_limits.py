import asyncio
from datetime import datetime

import pytest

import perdure
from perdure import Limit, activity, workflow
from perdure.testing import environment
from tests.support.polling import wait_until

ONE_AT_A_TIME = Limit("tenant", concurrency=1)


@activity.define(limit=ONE_AT_A_TIME)
async def load_rows() -> None:
    pass


@workflow.define
async def import_rows(start_time: datetime | None = None) -> tuple[datetime, datetime]:
    current_time = workflow.now()
    await load_rows()
    await asyncio.sleep(60)
    if start_time is None:
        workflow.continue_as_new(current_time)
    return start_time, workflow.now()


@workflow.define
async def import_all(concurrency: int) -> list[tuple[datetime, datetime]]:
    limit = Limit("tenant", concurrency=concurrency)
    return await asyncio.gather(*(workflow.run_child(import_rows, limit=limit) for _ in range(5)))


@workflow.define
async def hold_permit() -> None:
    workflow.add_tags("admitted", "temporary", "tenant")
    workflow.remove_tags("temporary", "absent")
    await asyncio.Future()


def count_overlaps(periods):
    return max(sum(start <= time < end for start, end in periods) for time, _ in periods)


async def wait_for_admission(handle):
    async def is_admitted():
        return "admitted" in (await handle.describe()).tags

    await wait_until(is_admitted)


async def test_a_limit_caps_starts_and_children_across_continue_as_new():
    async with environment(import_all, import_rows, load_rows) as env:
        runs = (env.client.run(import_rows, limit=ONE_AT_A_TIME) for _ in range(3))
        assert count_overlaps(await asyncio.gather(*runs)) == 1
        assert count_overlaps(await env.client.run(import_all, 2)) == 2


async def test_a_rate_spaces_runs_and_a_delayed_run_holds_no_permit():
    async with environment(import_rows, load_rows) as env:
        limit, now = Limit("rate", rate=1, per=1000), env.now()
        runs = (env.client.run(import_rows, limit=limit, delay=delay) for delay in (5000, 0, 0))
        periods = await asyncio.gather(*runs)
        assert sorted(round((start - now).total_seconds(), -3) for start, _ in periods) == [
            0,
            1000,
            5000,
        ]


async def test_waiting_runs_survive_a_restart_and_are_admitted_as_others_close(engine):
    async with engine(hold_permit) as client:
        await wait_for_admission(await client.start(hold_permit, id="a", limit=ONE_AT_A_TIME))
        for name in "bc":
            await client.start("hold_permit", id=name, limit=ONE_AT_A_TIME, tags=["tenant"])
    async with engine(hold_permit) as client:
        first, cancelled, last = map(client.handle, "abc")
        assert (await last.describe()).waiting_for == ["a permit of its limit 'tenant'"]
        await cancelled.cancel()
        with pytest.raises(perdure.WorkflowCancelled):
            await cancelled.result()
        await first.terminate()
        await wait_for_admission(last)
        assert list((await last.describe()).tags) == ["tenant", "admitted"]
        await cancelled.retry()
        assert (await cancelled.describe()).waiting_for == ["a permit of its limit 'tenant'"]
        await last.terminate()
        await wait_for_admission(cancelled)
