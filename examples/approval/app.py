"""Human approval with a deadline: one reminder halfway, and expiry if no decision arrives.

python examples/approval/app.py
"""

import asyncio
from contextlib import suppress
from datetime import timedelta

import perdure
from perdure import Failure, activity, workflow


@activity.define
async def ask(message: str) -> None:
    print(f"{message} (perdure update {activity.info().workflow_id} decide true YOUR_NAME)")


@workflow.define
class Approval:
    def __init__(self) -> None:
        self.outcome: str | None = None

    async def run(self, request: str, deadline: timedelta = timedelta(days=3)) -> str:
        for prefix in ("Please approve", "Reminder"):
            await ask(f"{prefix}: {request}")
            with suppress(TimeoutError):
                await workflow.wait_until(lambda: self.outcome is not None, timeout=deadline / 2)
            if self.outcome:
                return self.outcome
        return "expired"

    @workflow.update
    def decide(self, approved: bool, by: str) -> None:
        self.outcome = f"{'approved' if approved else 'rejected'} by {by}"

    @decide.validator
    def _check_undecided(self, approved: bool, by: str) -> None:
        if self.outcome:
            raise Failure(f"already {self.outcome}")


async def main() -> None:
    async with perdure.embedded(Approval, ask) as client:
        laptop = await client.start(Approval, "a laptop")
        await laptop.update(Approval.decide, True, "Grace")
        print("laptop:", await laptop.result())
        print("yacht:", await client.run(Approval, "a yacht", timedelta(seconds=0.2)))


if __name__ == "__main__":
    asyncio.run(main())
