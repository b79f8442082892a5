"""Workflows for the client's tests."""

import asyncio
from dataclasses import dataclass
from datetime import date
from decimal import Decimal

from perdure import Failure, Retry, activity, workflow

task_tokens: list[str] = []


class Declined(Failure):
    pass


@dataclass
class Invoice:
    total: Decimal
    due: date


@activity.define
async def double(number: int) -> int:
    return 2 * number


@activity.define(retry=Retry(initial=3600))
async def flaky() -> int:
    if activity.info().attempt == 1:
        raise ConnectionError("connection reset")
    return activity.info().attempt


@activity.define
async def crawl() -> None:
    activity.heartbeat({"page": 7}, progress=0.25)
    await asyncio.Event().wait()


@activity.define
async def request_approval() -> int:
    task_tokens.append(activity.info().token)
    activity.complete_later()


@workflow.define
async def doubling(number: int) -> int:
    return await double(number)


@workflow.define
async def billing(invoice: Invoice) -> Invoice:
    if invoice.total < 0:
        raise Declined("a negative total", {"total": str(invoice.total)})
    return invoice


@workflow.define
async def echo(text: str) -> str:
    return text


@workflow.define(queue="night", version="2", priority=4)
async def nightly() -> str:
    return "done"


@workflow.define
async def dividing_by_zero() -> float:
    return 1 / 0


@workflow.define
async def sleeping(seconds: float) -> None:
    await asyncio.sleep(seconds)


@workflow.define
async def retrying() -> int:
    return await flaky()


@workflow.define
async def awaiting_approval() -> int:
    return await request_approval()


@workflow.define
async def busy() -> None:
    await asyncio.gather(
        crawl(),
        flaky(),
        activity.named("missing")(),
        asyncio.sleep(3600),
        workflow.run_child(sleeping, 3600.0, id="sleeper"),
    )


@workflow.define
async def parent() -> None:
    await workflow.run_child(echo, "hello", id="child")
    await asyncio.sleep(10**9)


@workflow.define
class Relay:
    """Continues as new at each `step` signal, and returns `text` after `steps` of them."""

    def __init__(self) -> None:
        self.has_signal = False

    async def run(self, steps: int, text: str) -> str:
        if steps:
            await workflow.wait_until(lambda: self.has_signal)
            workflow.continue_as_new(steps - 1, text)
        return text

    @workflow.signal
    def step(self) -> None:
        self.has_signal = True


@workflow.define
class Cart:
    def __init__(self) -> None:
        self.items: list[str] = []
        self.closed = False

    async def run(self) -> list[str]:
        await workflow.wait_until(lambda: self.closed and workflow.handlers_finished())
        return self.items

    @workflow.signal
    def put(self, item: str) -> None:
        self.items.append(item)

    @workflow.signal
    def close(self) -> None:
        self.closed = True

    @workflow.query
    def item(self, index: int) -> str:
        return self.items[index]

    @workflow.update
    async def add(self, item: str) -> int:
        if item == "gold":
            raise Declined("over budget")
        self.items.append(item)
        return len(self.items)

    @add.validator
    def _validate_item(self, item: str) -> None:
        if not item:
            raise ValueError("an item needs a name")

    @workflow.update
    async def wait_until_closed(self) -> int:
        await workflow.wait_until(lambda: self.closed)
        return len(self.items)
