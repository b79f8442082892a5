import asyncio
import time
from pathlib import Path

from perdure import Failure, Retry, activity, workflow

FAST_RETRY = Retry(3, initial=0.01)


@activity.define(retry=FAST_RETRY)
async def write_async(values: list) -> None:
    for value in values:
        activity.write_stream("tokens", value)


@activity.define(retry=FAST_RETRY)
def write_in_thread(values: list) -> None:
    for value in values:
        activity.write_stream("tokens", value)


@activity.define(retry=FAST_RETRY, process=True)
def write_in_process(values: list) -> None:
    for value in values:
        activity.write_stream("tokens", value)


@activity.define(retry=FAST_RETRY)
def run_script(directory: str, *scripts: list[str]) -> None:
    """Each attempt runs one script, whose steps are items, "wait:FILE", "raise" or "fail"."""
    for step in scripts[activity.info().attempt - 1]:
        if step.startswith("wait:"):
            while not Path(directory, step.removeprefix("wait:")).exists():
                activity.heartbeat()
                time.sleep(0.005)
        elif step == "raise":
            raise ConnectionError("the provider closed the connection")
        elif step == "fail":
            raise Failure("the request is invalid")
        else:
            activity.write_stream("tokens", step)


@workflow.define
async def write_values(activity_name: str, values: list) -> None:
    workflow.write_stream("status", "started")
    await activity.named(activity_name)(values)
    workflow.write_stream("status", "finished")


@workflow.define
async def run_scripts(directory: str, calls: list[list[list[str]]]) -> None:
    await asyncio.gather(*(run_script(directory, *scripts) for scripts in calls))


@workflow.define
async def count_down(remaining: int, delay_s: float = 0) -> None:
    workflow.write_stream("tokens", f"workflow {remaining}")
    await write_async([f"activity {remaining}"])
    await asyncio.sleep(delay_s)
    if remaining:
        workflow.continue_as_new(remaining - 1, delay_s)


@workflow.define
class Echo:
    is_closed = False

    async def run(self) -> None:
        await workflow.wait_until(lambda: self.is_closed)

    @workflow.update
    def write(self, name: str, values: list) -> None:
        for value in values:
            workflow.write_stream(name, value)

    @workflow.query
    def write_in_query(self) -> None:
        workflow.write_stream("tokens", "from a query")

    @workflow.signal
    def close(self) -> None:
        self.is_closed = True
