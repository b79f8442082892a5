import asyncio
from typing import Any

import perdure
from perdure import activity, workflow


@workflow.define
class Order:
    def __init__(self) -> None:
        self.ending: str | None = None

    async def run(self) -> None:
        await workflow.wait_until(lambda: self.ending is not None)
        if self.ending == "continue":
            workflow.continue_as_new()
        if self.ending == "fail":
            await decline()

    @workflow.update
    def change(self, values: dict[str, Any]) -> dict[str, Any]:
        workflow.set_attributes(**values)
        return workflow.info().attributes

    @workflow.update
    async def start_child(self, child_id: str, values: dict[str, Any]) -> None:
        await workflow.start_child(Order, id=child_id, attributes=values, on_parent_close="abandon")

    @workflow.update
    def end(self, ending: str) -> None:
        self.ending = ending


@activity.define
async def decline() -> None:
    raise perdure.Failure("declined")


@activity.define(retry=perdure.Retry(initial=3_600, maximum=3_600))
async def charge(attempt_count: int) -> None:
    if activity.info().attempt < attempt_count:
        raise ConnectionError("the gateway is down")


@workflow.define
class Payment:
    async def run(self, attempt_counts: list[int]) -> None:
        await asyncio.gather(*map(charge, attempt_counts))
        await workflow.wait_until(lambda: False)
