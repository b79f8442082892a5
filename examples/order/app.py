"""An order: verify the customer, the inventory and the card, then ship and notify.

perdure run examples/order/app.py:order @examples/order/order.json
"""

import asyncio
from decimal import Decimal

from pydantic import BaseModel, Field

from perdure import Failure, Retry, activity, workflow

STOCK = {"notebook": 40, "pen": 500}
DECLINED_CARDS = {"0002"}


class Item(BaseModel):
    sku: str
    quantity: int = Field(gt=0)
    price: Decimal = Field(ge=0)


class Order(BaseModel):
    id: str
    customer: str
    card: str
    items: list[Item] = Field(min_length=1)


class Shipment(BaseModel):
    order_id: str
    tracking: str
    total: Decimal


class Refused(Failure):
    """A business failure, so it is not retried."""


@activity.define(timeout=10)
async def verify_customer(email: str) -> None:
    if "@" not in email:
        raise Refused(f"{email} is not a customer")


@activity.define(timeout=10)
async def verify_inventory(items: list[Item]) -> None:
    for item in items:
        if item.quantity > STOCK.get(item.sku, 0):
            raise Refused(f"not enough of {item.sku} in stock")


@activity.define(timeout=30, retry=Retry(attempts=5))
async def verify_card(card: str, amount: Decimal) -> None:
    if card in DECLINED_CARDS:
        raise Refused(f"card {card} was declined for {amount}")


@activity.define
def ship(order: Order) -> str:
    """A plain `def` runs in a thread, so it may block."""
    return f"TRACK-{order.id}"


@activity.define
async def notify(email: str, tracking: str) -> None:
    print(f"To {email}: your order is on its way as {tracking}")


@workflow.define
async def order(order: Order) -> Shipment:
    total = sum((item.price * item.quantity for item in order.items), Decimal())
    await asyncio.gather(
        verify_customer(order.customer),
        verify_inventory(order.items),
        verify_card(order.card, total),
    )
    tracking = await ship(order)
    await notify(order.customer, tracking)
    return Shipment(order_id=order.id, tracking=tracking, total=total)
