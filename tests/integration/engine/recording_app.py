"""An app that logs each step to a file. Run as a script, it starts an embedded engine."""

import asyncio
import os
import sys
import time
from pathlib import Path

import perdure
from perdure import activity, workflow
from tests.support.polling import wait_until


@activity.define
async def record_step(directory: str, name: str) -> str:
    with Path(directory, "steps.log").open("a") as log:
        print(name, file=log)
    await wait_until(
        lambda: not Path(directory, f"block-{name}").exists(), f"step {name} to unblock"
    )
    return name


@workflow.define
async def run_three_steps(directory: str) -> list[str]:
    return [await record_step(directory, name) for name in "abc"]


@workflow.define
async def run_step_on_follower(directory: str) -> str:
    return await record_step.with_options(queue="follower")(directory, "a")


async def main(db: str) -> None:
    async with perdure.embedded(record_step, run_three_steps, run_step_on_follower, db=db):
        print("ready", flush=True)
        await wait_until(Path(db).with_name("fork").exists, timeout_s=600)
        if not (child_pid := os.fork()):
            time.sleep(120)
            os._exit(0)
        print(f"forked {child_pid}", flush=True)
        await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
