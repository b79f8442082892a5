from dataclasses import dataclass

from perdure import Retry, activity, workflow


@dataclass
class Payment:
    cents: int


@dataclass
class Receipt:
    cents: int


@activity.define(retry=Retry(attempts=None, initial=0.1, maximum=0.5))
async def settle(payment: Payment) -> Receipt:
    return Receipt(payment.cents)


@workflow.define
class Ledger:
    """Returns an entry for each payment and message, and then its fee."""

    def __init__(self) -> None:
        self.fee, self.is_closed = 100, False
        self.entries: list[str] = []

    async def run(self, first_payment: Payment) -> list[str]:
        await self.pay(first_payment)
        await workflow.wait_until(lambda: self.is_closed)
        await workflow.handlers_finished()
        return [*self.entries, f"fee {self.fee}"]

    @workflow.signal
    async def pay(self, payment: Payment) -> None:
        receipt = await settle(payment)
        self.entries.append(f"{receipt.cents} USD")

    @workflow.signal
    def close(self) -> None:
        self.is_closed = True

    @workflow.query
    def get_fee(self) -> int:
        return self.fee


@workflow.define
class Onboarding:
    def __init__(self) -> None:
        self.is_closed = False

    async def run(self) -> int:
        await settle(Payment(1))
        await workflow.wait_until(lambda: self.is_closed)
        return 1

    @workflow.signal
    def close(self) -> None:
        self.is_closed = True
