"""Variants of the baseline chain, each of which uses one feature in every step."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextvars import ContextVar
from datetime import datetime
from decimal import Decimal
from uuid import UUID

import anyio
from pydantic import BaseModel

from benchmarks.apps.plain import chain, step
from perdure import GraphTask, Limit, activity, propagate_context, register_type, workflow

__all__ = ["chain", "step"]

STEP_COUNT = 5

increment = propagate_context(ContextVar[int]("increment"))


class Line(BaseModel):
    product: str
    quantity: int
    price: Decimal


class Order(BaseModel):
    id: UUID
    placed: datetime
    lines: list[Line]
    revision: int


@activity.define
def add_one_in_thread(value: int) -> int:
    return value + 1


@activity.define(process=True)
def add_one_in_subprocess(value: int) -> int:
    return value + 1


@activity.define(idempotent=False)
async def add_one_at_most_once(value: int) -> int:
    return value + 1


@activity.define(limit=Limit(key="shared", concurrency=1000))
async def add_one_with_limit(value: int) -> int:
    return value + 1


@activity.resource
async def open_increment() -> AsyncIterator[int]:
    yield 1


@activity.define
async def add_resource(value: int) -> int:
    return value + activity.get_resource(open_increment)


@activity.define
async def add_context(value: int) -> int:
    return value + increment.get()


@activity.define
async def add_one_with_client(value: int) -> int:
    return await activity.get_client().run(child_step, value)


@activity.define
async def rotate_text(text: str) -> str:
    return text[1:] + text[0]


@activity.define
async def revise_order(order: Order) -> Order:
    return order.model_copy(update={"revision": order.revision + 1})


@activity.define(name="node", version="1")
async def count_parents(task: GraphTask) -> int:
    return len(task.parents)


@activity.define
async def sleep_for(duration_s: int) -> int:
    if duration_s:
        await asyncio.sleep(duration_s)
    return 1


@workflow.define
async def child_step(value: int) -> int:
    return value + 1


async def add_one_in_child(value: int) -> int:
    return await workflow.run_child(child_step, value)


async def add_one_after_timer(value: int) -> int:
    await asyncio.sleep(0.001)
    return value + 1


async def add_one_in_anyio_group(value: int) -> int:
    async with anyio.create_task_group() as group:
        task = group.create_task(step(value))
    return task.return_value


async def add_one_in_limited_child(value: int) -> int:
    return await workflow.run_child(child_step, value, limit=Limit("shared", concurrency=1000))


async def add_one_with_tags(value: int) -> int:
    workflow.add_tags("step")
    value = await step(value)
    workflow.remove_tags("step")
    return value


class Quantity:
    def __init__(self, value: int) -> None:
        self.value = value


register_type(Quantity, name="quantity", encode=lambda quantity: quantity.value, decode=Quantity)


@activity.define
async def increment_quantity(quantity: Quantity) -> Quantity:
    return Quantity(quantity.value + 1)


async def add_one_as_registered_type(value: int) -> int:
    return (await increment_quantity(Quantity(value))).value


STEP_TYPES: dict[str, Callable[[int], Awaitable[int]]] = {
    "sync-activity": add_one_in_thread,
    "subprocess-activity": add_one_in_subprocess,
    "at-most-once": add_one_at_most_once,
    "limited": add_one_with_limit,
    "child": add_one_in_child,
    "limited-child": add_one_in_limited_child,
    "tags": add_one_with_tags,
    "registered-type": add_one_as_registered_type,
    "timer-1ms": add_one_after_timer,
    "resource": add_resource,
    "context": add_context,
    "activity-client": add_one_with_client,
    "anyio": add_one_in_anyio_group,
}


@workflow.define
async def step_chain(step_type: str, value: int) -> int:
    for _ in range(STEP_COUNT):
        value = await STEP_TYPES[step_type](value)
    return value


@workflow.define
async def text_chain(text: str) -> str:
    for _ in range(STEP_COUNT):
        text = await rotate_text(text)
    return text


@workflow.define
async def model_chain(order: Order) -> Order:
    for _ in range(STEP_COUNT):
        order = await revise_order(order)
    return order


@workflow.define
async def sleep_fan_out(count: int, duration_s: int) -> int:
    return sum(await asyncio.gather(*(sleep_for(duration_s) for _ in range(count))))


@workflow.define
class Counter:
    def __init__(self) -> None:
        self.count = 0

    async def run(self) -> None:
        await workflow.wait_until(lambda: False)

    @workflow.signal
    def increment(self) -> None:
        self.count += 1

    @workflow.query
    def get_sum(self, value: int) -> int:
        return self.count + value

    @workflow.update
    async def add_one(self, value: int) -> int:
        return value + 1
