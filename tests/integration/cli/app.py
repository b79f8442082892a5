"""The workflows and activities that the CLI tests run."""

import os
from datetime import date
from pathlib import Path

from pydantic import BaseModel

from perdure import Failure, activity, workflow
from tests.support.polling import wait_until


class Parcel(BaseModel):
    to: str
    grams: int


@activity.define
async def uppercase(text: str) -> str:
    # Prints only on request, since the engine shares standard output with the command under test.
    if "verbose" in text:
        print("activity output")
    return text.upper()


@activity.define
async def run_step(directory: str, name: str) -> int:
    """Logs its start, then blocks while the file `block-NAME` exists."""
    with Path(directory, "steps").open("a") as log:
        print(name, file=log)
    await wait_until(lambda: not Path(directory, f"block-{name}").exists(), "unblocking", 600)
    return os.getpid()


@activity.define
async def export_token(path: str) -> int:
    Path(path).write_text(activity.info().token)
    return activity.complete_later()


@workflow.define
async def greet(name: str) -> str:
    return await uppercase(f"hello {name}")


@workflow.define
async def echo(*values):
    return list(values)


@workflow.define
async def get_weight(parcel: Parcel) -> int:
    return parcel.grams


@workflow.define
async def return_untyped():
    return {date(2030, 1, 2): Parcel(to="Ada", grams=5), "set": {1}}


@workflow.define
async def fail(message: str) -> None:
    raise Failure(message)


@workflow.define
async def run_steps(directory: str) -> list[int]:
    return [await run_step(directory, name) for name in ("one", "two", "three")]


@workflow.define
async def call_unserved_activity() -> None:
    await activity.named("missing_activity")()


@workflow.define
async def complete_by_token(path: str) -> int:
    return await export_token(path)


@workflow.define
class Counter:
    def __init__(self):
        self.count = 0
        self.is_finished = False

    async def run(self) -> int:
        await workflow.wait_until(lambda: self.is_finished)
        return self.count

    @workflow.signal
    def finish(self) -> None:
        self.is_finished = True

    @workflow.query
    def total(self) -> int:
        return self.count

    @workflow.update
    def add(self, amount: int) -> int:
        self.count += amount
        return self.count

    @add.validator
    def _validate_add(self, amount: int) -> None:
        if not amount:
            raise Failure("amount must not be 0")
