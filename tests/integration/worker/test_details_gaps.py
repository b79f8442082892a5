"""An attempt that would drop a field of its heartbeat details reports that, wherever it runs."""

from dataclasses import dataclass

import pytest

from perdure import activity
from perdure.interceptors import Interceptor
from perdure.shared.protocol.builds import GapPolicy
from perdure.shared.protocol.messages import AttemptResult
from tests.unit.activity_worker.harness import open_worker


@dataclass
class Cursor:
    row: int


def read_row() -> int:
    try:
        return activity.info().last_heartbeat_as(Cursor).row
    except Exception:
        return 0


class Passthrough(Interceptor):
    async def intercept_activity(self, call, proceed):
        return await proceed(call)


read_in_thread = activity.define(name="read_in_thread")(read_row)
read_in_process = activity.define(name="read_in_process", process=True)(read_row)


@pytest.mark.parametrize("interceptors", [[], [Passthrough()]], ids=["plain", "intercepted"])
async def test_an_unknown_field_is_reported_until_it_may_be_dropped(interceptors):
    async def run_attempt(name, policy):
        task = coordinator.build_task(name, last_heartbeat='{"row":7,"currency":"JPY"}')
        task.details_gap_policy = policy
        coordinator.send(task)
        report = await coordinator.wait_for_message(AttemptResult, task.task_token)
        return report.status, report.result, [gap.name for gap in report.gaps]

    async with open_worker(read_in_thread, read_in_process, *interceptors) as coordinator:
        for name in "read_in_thread", "read_in_process":
            assert await run_attempt(name, GapPolicy.REPORT) == ("incompatible", None, ["currency"])
            assert await run_attempt(name, GapPolicy.DROP) == ("completed", "7", [])
