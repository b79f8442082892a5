"""A program that runs its own decider. It prints what its workflows did with their sets."""

import asyncio
import json
import sys
from contextlib import suppress

import perdure
from perdure import workflow
from tests.support.polling import wait_until

USERS = ("ada", "bob", "cy", "dee", "eve", "fay")


@workflow.define
class Trials:
    def __init__(self):
        self.expired_users = []

    async def run(self, seconds_by_user: dict[str, int], is_concurrent: bool):
        self.seconds_by_user = seconds_by_user
        if is_concurrent:
            await asyncio.gather(*map(self.expire_trial, set(USERS)))
        for user in set(USERS):
            await self.expire_trial(user)

    async def expire_trial(self, user):
        await asyncio.sleep(self.seconds_by_user[user])
        self.expired_users.append(user)

    @workflow.query
    def list_expired_users(self) -> list[str]:
        return self.expired_users


@workflow.define
class SeatPool:
    def __init__(self):
        self.free_seats = {f"A{index}" for index in range(8)}

    async def run(self):
        await workflow.wait_until(lambda: False)

    @workflow.update
    def reserve_seat(self) -> str:
        return self.free_seats.pop()


async def wait_for_expiry(handle):
    try:
        return await wait_until(lambda: handle.query(Trials.list_expired_users))
    except (perdure.WorkflowStuck, perdure.QueryFailed) as error:
        return str(error)


async def run_program(open_engine, is_restart):
    first_user = next(iter(set(USERS)))
    report = {"first_user": first_user, "seats": []}
    async with open_engine(Trials, SeatPool) as client:
        pool = await client.start(SeatPool, id="pool", if_exists="attach")
        with suppress(perdure.WorkflowStuck):
            for _ in range(4):
                report["seats"].append(await pool.update(SeatPool.reserve_seat))
        seconds_by_user = dict.fromkeys(USERS, 86_400) | {first_user: 1}
        for id, is_concurrent in ("concurrent", True), ("sequential", False):
            arguments = seconds_by_user, is_concurrent
            handle = await client.start(Trials, *arguments, id=id, if_exists="attach")
            if is_restart:
                report[id] = await wait_for_expiry(handle)
            else:
                await wait_until(handle.describe, predicate=lambda run: run.build_id)
    print(json.dumps(report))


if __name__ == "__main__":
    asyncio.run(run_program(getattr(perdure, sys.argv[1]), sys.argv[2] == "restart"))
