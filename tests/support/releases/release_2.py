import asyncio
from dataclasses import dataclass

from perdure import Retry, activity, workflow


@dataclass
class Payment:
    cents: int
    currency: str = "USD"


@dataclass
class Receipt:
    cents: int
    currency: str = "USD"


@activity.define(retry=Retry(attempts=None, initial=0.1, maximum=0.5))
async def settle(payment: Payment, is_refund: bool = False) -> Receipt:
    return Receipt(-payment.cents if is_refund else payment.cents, payment.currency)


@workflow.define
class Ledger:
    def __init__(self) -> None:
        self.fee, self.is_closed = 100, False
        self.entries: list[str] = []

    async def run(self, first_payment: Payment, note: str = "") -> list[str]:
        if workflow.patched("discount"):
            self.fee = 90
        self.entries += [note] if note else []
        await self.pay(first_payment)
        await workflow.wait_until(lambda: self.is_closed)
        await workflow.handlers_finished()
        return [*self.entries, f"fee {self.fee}"]

    @workflow.signal
    async def pay(self, payment: Payment) -> None:
        receipt = await settle(payment)
        self.entries.append(f"{receipt.cents} {receipt.currency}")

    @workflow.signal
    async def refund(self, cents: int) -> None:
        receipt = await settle(Payment(cents), is_refund=True)
        self.entries.append(f"{receipt.cents} {receipt.currency}")

    @workflow.update
    def annotate(self, note: str) -> str:
        self.entries.append(note)
        return note

    @workflow.signal
    def close(self) -> None:
        self.is_closed = True

    @workflow.query
    def get_fee(self) -> int:
        return self.fee

    @workflow.query
    def count_entries(self) -> int:
        return len(self.entries)


@workflow.define
class Onboarding:
    """Cannot replay a run of release 1, nor can that release replay a run of this one."""

    def __init__(self) -> None:
        self.is_closed = False

    async def run(self) -> int:
        await asyncio.sleep(0.01)
        await workflow.wait_until(lambda: self.is_closed)
        return 2

    @workflow.signal
    def close(self) -> None:
        self.is_closed = True
