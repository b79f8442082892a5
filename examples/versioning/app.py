"""A versioned change: a run that started under the old code completes under the new code.

python examples/versioning/app.py
"""

import asyncio

import perdure
from perdure import activity, workflow


@activity.define
async def send_letter(user: str) -> str:
    return f"letter to {user}"


@activity.define
async def send_email(user: str) -> str:
    return f"email to {user}"


class Confirmable:
    confirmed = False

    @workflow.signal
    def confirm(self) -> None:
        self.confirmed = True


@workflow.define(name="signup")
class OldSignup(Confirmable):
    async def run(self, user: str) -> str:
        confirmation = await send_letter(user)
        await workflow.wait_until(lambda: self.confirmed)
        return confirmation


@workflow.define(name="signup")
class NewSignup(Confirmable):
    async def run(self, user: str) -> str:
        # False only for a run that passed this point under the old code.
        send = send_email if workflow.patched("email-instead") else send_letter
        confirmation = await send(user)
        await workflow.wait_until(lambda: self.confirmed)
        return confirmation


async def main() -> None:
    async with perdure.embedded(OldSignup, send_letter) as client:
        old_handle = await client.start(OldSignup, "ada")
        async for watch_event in old_handle.watch():
            if watch_event.event.type == "ActivityTaskCompleted":
                break

    async with perdure.embedded(NewSignup, send_letter, send_email) as client:
        for handle in client.handle(old_handle.id), await client.start(NewSignup, "grace"):
            await handle.signal(NewSignup.confirm)
            print(await handle.result())


if __name__ == "__main__":
    asyncio.run(main())
