"""An app and its load generator, which use only the names that release 0.1.0 documents.

As a script, it runs orders until SIGTERM, checks each result, and prints how many finished.
"""

import asyncio
import itertools
import signal
from decimal import Decimal

from pydantic import BaseModel, Field

import perdure
from perdure import activity, workflow


class Item(BaseModel):
    price: Decimal = Field(gt=0)
    currency: str = "USD"
    description: str = ""


@activity.define(
    retry=perdure.Retry(attempts=None, initial=0.1), limit=perdure.Limit("tax", concurrency=50)
)
async def add_tax(item: Item) -> Item:
    await asyncio.sleep(0.02)
    return item.model_copy(update={"price": item.price + 1})


@workflow.define
async def price_items(items: list[Item]) -> Decimal:
    return sum((item.price for item in await asyncio.gather(*map(add_tax, items))), Decimal())


@workflow.define
class Order:
    def __init__(self, items: list[Item], is_continued: bool) -> None:
        self.items, self.is_closed = items, is_continued

    async def run(self, items: list[Item], is_continued: bool) -> Decimal:
        fee = 5 if workflow.patched("fee") else 0
        await workflow.wait_until(lambda: self.is_closed)
        await asyncio.sleep(0.05)
        if not is_continued:
            workflow.continue_as_new(self.items, True)
        return fee + await workflow.run_child(price_items, self.items)

    @workflow.signal
    def add(self, item: Item) -> None:
        self.items.append(item)

    @workflow.update
    def close(self) -> int:
        self.is_closed = True
        return len(self.items)

    @workflow.query
    def list_currencies(self) -> list[str]:
        return [item.currency for item in self.items]


async def open_order(client, description=""):
    handle = await client.start(Order, [Item(price=10, description=description)], False)
    await handle.signal(Order.add, Item(price=20, currency="JPY", description=description))
    assert await handle.query(Order.list_currencies) == ["USD", "JPY"]
    return handle


async def finish_order(handle):
    assert await handle.update(Order.close) == 2
    assert await handle.result() == 37


async def generate_load():
    stopping, finished_numbers = asyncio.Event(), itertools.count()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)

    async def run_orders(description):
        long_order = await open_order(client, description)  # stays open through the upgrade
        while not stopping.is_set():
            await finish_order(await open_order(client, description))
            print("finished", next(finished_numbers))
        await finish_order(long_order)

    async with perdure.connect(patience=120) as client:
        await asyncio.gather(*map(run_orders, ["", "long text " * 2_000] * 5))


if __name__ == "__main__":
    import upgrade_app  # the roles know its classes under this name

    asyncio.run(upgrade_app.generate_load())
