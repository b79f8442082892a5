"""One long-lived workflow per account, changed by updates and read by queries.

python examples/account/app.py
"""

import asyncio
from decimal import Decimal

import perdure
from perdure import Failure, workflow


@workflow.define
class Account:
    def __init__(self, opening_balance: Decimal) -> None:
        self.funds = opening_balance
        self.closed = False

    async def run(self, opening_balance: Decimal) -> Decimal:
        await workflow.wait_until(lambda: self.closed or workflow.info().continue_as_new_advised)
        if not self.closed:
            workflow.continue_as_new(self.funds)  # bounds the length of the history
        return self.funds

    @workflow.update
    def deposit(self, amount: Decimal) -> Decimal:
        self.funds += amount
        return self.funds

    @deposit.validator
    def _check_amount(self, amount: Decimal) -> None:
        if amount <= 0:
            raise Failure(f"amount must be positive, got {amount}")

    @workflow.update
    def withdraw(self, amount: Decimal) -> Decimal:
        self.funds -= amount
        return self.funds

    @withdraw.validator
    def _check_funds(self, amount: Decimal) -> None:
        self._check_amount(amount)
        if amount > self.funds:
            raise Failure(f"the balance is only {self.funds}")

    @workflow.query
    def balance(self) -> Decimal:
        return self.funds

    @workflow.signal
    def close(self) -> None:
        self.closed = True


async def main() -> None:
    async with perdure.embedded(Account) as client:
        account = await client.start(Account, Decimal(100))
        print("after a deposit:", await account.update(Account.deposit, Decimal("20.50")))
        try:
            await account.update(Account.withdraw, Decimal(500))
        except perdure.UpdateRejected as error:
            print("rejected:", error)
        await account.signal(Account.close)
        print("closed with", await account.result())


if __name__ == "__main__":
    asyncio.run(main())
