"""The workflows in the recorded stores. Their steps must never change; add new ones instead."""

import asyncio
from datetime import UTC, datetime
from decimal import Decimal

from pydantic import BaseModel

from perdure import Failure, GraphTask, Limit, activity, workflow

CENTURY_S = 100 * 365 * 86_400
LATER = "later"  # a queue that nothing serves while recording


class Invoice(BaseModel):
    total: Decimal
    due: datetime
    lines: dict[int, tuple[str, bytes]]


INVOICE = Invoice(
    total=Decimal("19.90"), due=datetime(2030, 1, 2, tzinfo=UTC), lines={1: ("pen ✎", b"\xff")}
)


class Declined(Failure):
    pass


@activity.define
async def echo(text: str) -> str:
    return text


@activity.define
async def decline() -> None:
    raise Declined("no funds", {"short": 5})


@activity.define
async def task(task: GraphTask) -> list[str]:
    return sorted(task.parents)


@workflow.define
async def bill(invoice: Invoice) -> Invoice:
    await echo("billed")
    return invoice


@workflow.define
async def declined() -> None:
    await decline()


@workflow.define
async def drawn() -> list[str]:
    """Its random numbers and uuids are in its activities' inputs, so replay must draw the same."""
    values = [str(workflow.random().random()), str(workflow.uuid()), str(workflow.now())]
    before = [await echo(value) for value in values]
    return [*before, await echo.with_options(queue=LATER)("resumed")]


@workflow.define
async def wide(count: int) -> int:
    limited = echo.with_options(queue=LATER, limit=Limit("recorded", concurrency=2), priority=1)
    once = echo.with_options(queue=LATER, idempotent=False)
    calls = [limited("x" * 300) for _ in range(count)] + [once("x")]
    return sum(map(len, await asyncio.gather(*calls)))


@workflow.define
async def sleeper(seconds: float) -> str:
    await asyncio.sleep(seconds)
    return "awake"


@workflow.define
class Account:
    def __init__(self, balance: int, generation: int) -> None:
        self.balance = balance
        self.closed = False

    async def run(self, balance: int, generation: int) -> int:
        if generation == 0:
            workflow.continue_as_new(balance + 1, 1)
        if workflow.patched("audit"):
            await echo("audited")
        await workflow.wait_until(lambda: self.closed, timeout=CENTURY_S)
        return self.balance

    @workflow.update
    async def deposit(self, amount: int) -> int:
        self.balance += amount
        return self.balance

    @workflow.signal
    def close(self) -> None:
        self.closed = True


@workflow.define
async def booking() -> int:
    async with workflow.Saga() as saga:
        saga.compensate(echo, "refund")
        await echo("charge")
        return await workflow.run_child(Account, 10, 0, id="account")


@workflow.define
async def conversation(turn_count: int) -> list[int]:
    """From format 2, its events are compressed against each other, the open activity's included."""
    text = ""
    for turn in range(turn_count):
        text = await echo(text + f"turn {turn} ✎ " * 500)
    return [len(text), len(await echo.with_options(queue=LATER)(text + "end"))]


@activity.define
async def narrate(first: int, count: int) -> None:
    for number in range(first, first + count):
        activity.write_stream("numbers", number)


@workflow.define
async def narrated(queue: str) -> None:
    """Its stream has short entries, and a long one, which format 2 compresses."""
    workflow.write_stream("numbers", 0)
    await narrate(1, 20_000)
    await narrate(20_001, 1)
    await narrate.with_options(queue=queue)(20_002, 2)


@workflow.define
async def labelled() -> None:
    """Recorded from format 3."""
    workflow.set_attributes(total=INVOICE.total, due=INVOICE.due)
    await echo.with_options(queue=LATER)("resumed")
    workflow.set_attributes(total=None, paid=True)
