"""An order as an actor: a query returns its status, and a signal can cancel it until it ships.

python examples/order_actor/app.py
"""

import asyncio
from contextlib import suppress

import perdure
from perdure import Failure, activity, workflow


class Withdrawn(Failure):
    pass


@activity.define
async def reserve(order_id: str) -> None:
    print(f"reserved stock for {order_id}")


@activity.define
async def release(order_id: str) -> None:
    print(f"released stock for {order_id}")


@activity.define
async def charge(order_id: str) -> None:
    print(f"charged {order_id}")


@activity.define
async def refund(order_id: str) -> None:
    print(f"refunded {order_id}")


@activity.define
async def ship(order_id: str) -> None:
    print(f"shipped {order_id}")


@workflow.define
class Order:
    def __init__(self) -> None:
        self.stage = "paying"
        self.withdrawn = False

    async def run(self, order_id: str, packing_s: float = 3600) -> str:
        try:
            async with workflow.Saga() as saga:
                saga.compensate(release, order_id)
                await reserve(order_id)
                saga.compensate(refund, order_id)
                await charge(order_id)
                self.stage = "packing"
                with suppress(TimeoutError):
                    await workflow.wait_until(lambda: self.withdrawn, timeout=packing_s)
                if self.withdrawn:
                    raise Withdrawn
                self.stage = "shipping"
                await ship(order_id)
            self.stage = "shipped"
        except Withdrawn:
            self.stage = "cancelled"
        return self.stage

    @workflow.signal
    def cancel(self) -> None:
        self.withdrawn = True

    @workflow.query
    def status(self) -> str:
        return self.stage


async def main() -> None:
    async with perdure.embedded(Order, reserve, release, charge, refund, ship) as client:
        order = await client.start(Order, "1001")
        while await order.query(Order.status) != "packing":
            await asyncio.sleep(0.05)
        await order.signal(Order.cancel)
        print(await order.result())


if __name__ == "__main__":
    asyncio.run(main())
