"""Workflows that reach each state that the console shows."""

import asyncio
from datetime import date
from decimal import Decimal

from perdure import Failure, Graph, GraphTask, Retry, TaskResult, activity, workflow

declined_cards = set()


class Declined(Failure):
    pass


@activity.define
async def echo(value):
    return value


@activity.define
async def charge(card: str) -> str:
    if card in declined_cards:
        raise Declined(f"card {card} was declined", {"code": 51})
    return "paid"


@activity.define(retry=Retry(initial=3_600, maximum=3_600))
async def call_bank() -> int:
    if activity.info().attempt == 1:
        raise ConnectionError("the bank is down")
    return activity.info().attempt


@activity.define
async def run_task(task: GraphTask) -> str:
    if task.id == "failing":
        raise Declined("task input is invalid")
    return task.id


@activity.define
async def check_row(task: GraphTask) -> TaskResult:
    return TaskResult("FAILED_CONTINUE", "malformed") if task.id == "row-1001" else TaskResult()


@workflow.define
async def run_echo(value):
    return await echo(value)


@workflow.define
async def return_non_json_values():
    return [Decimal("1.50"), {3}, float("nan"), b"\xff", date(2030, 1, 2)]


@workflow.define
async def format_amount(amount: Decimal = Decimal(0)) -> str:
    return str(amount)


@workflow.define
async def pay(card: str) -> str:
    await echo("reserved")
    return await charge(card)


@workflow.define
async def transfer() -> int:
    return await call_bank()


@workflow.define
async def divide_by_zero() -> float:
    return 1 / 0


@workflow.define
async def continue_then_run_child(continues: bool) -> None:
    if continues:
        workflow.continue_as_new(False)
    await asyncio.sleep(0.01)
    await workflow.run_child(run_echo, "hello", id="the-child")


@workflow.define
async def abandon_children(phase: str) -> None:
    """With "continue", the next run inherits the children. With "return", they outlive it."""
    if phase == "wait":
        await workflow.wait_until(lambda: False)
    for child in Cart, divide_by_zero:
        await workflow.start_child(child, id=f"child-{child.__name__}", on_parent_close="abandon")
    if phase == "continue":
        workflow.continue_as_new("wait")


@workflow.define
async def fan_out(activity_count: int) -> None:
    await asyncio.gather(*(echo(index) for index in range(activity_count)))


@workflow.define
class Cart:
    def __init__(self) -> None:
        self.items: list[str] = []
        self.is_closed = False

    async def run(self) -> list[str]:
        await workflow.wait_until(lambda: self.is_closed)
        return self.items

    @workflow.signal
    def close(self) -> None:
        self.is_closed = True

    @workflow.query
    def size(self) -> int:
        return len(self.items)

    @workflow.update
    async def add(self, item: str) -> int:
        self.items.append(item)
        return len(self.items)

    @add.validator
    def _validate_add(self, item: str) -> None:
        if not item:
            raise ValueError("item must not be empty")


def build_failing_graph():
    graph = Graph()
    graph.add("first", run_task)
    graph.add("failing", run_task, after="first")
    graph.add("last", run_task, after="failing")
    return graph
