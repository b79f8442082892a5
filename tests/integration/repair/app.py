import asyncio
from collections import Counter

from perdure import Failure, GraphTask, Retry, TaskResult, activity, workflow

call_counts = Counter()
idempotency_keys = {}
failing_steps = set()


@activity.define
async def step(name: str) -> str:
    call_counts[name] += 1
    idempotency_keys.setdefault(name, []).append(activity.info().idempotency_key)
    if name in failing_steps:
        raise Failure(f"{name} failed")
    return name


@activity.define(retry=Retry(initial=3600, maximum=3600))
async def flaky() -> int:
    if activity.info().attempt == 1:
        raise OSError("temporarily unavailable")
    return activity.info().attempt


@workflow.define
async def chain(names: list[str]) -> list[str]:
    return [await step(name) for name in names]


@workflow.define
async def branches() -> list[str]:
    async def run_delayed_branch():
        await asyncio.sleep(0.05)
        return await step("b1") + await step("b2")

    results = await asyncio.gather(step("a"), run_delayed_branch(), return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results


@workflow.define
async def at_most_once() -> str:
    return await step.with_options(idempotent=False)("charge")


@workflow.define
async def booking() -> None:
    async with workflow.Saga() as saga:
        saga.compensate(step, "refund")
        await step("charge")
        await step("ship")


@workflow.define
async def retrying() -> int:
    return await flaky()


@workflow.define
class SignalWaiter:
    def __init__(self) -> None:
        self.messages = []

    async def run(self, name: str) -> list[str]:
        await step(f"{name}-before")
        await workflow.wait_until(lambda: "go" in self.messages)
        await step(f"{name}-after")
        return [workflow.info().workflow_id, *self.messages]

    @workflow.signal
    def add_message(self, message: str) -> None:
        self.messages.append(message)


@workflow.define
async def parent_of_two() -> list[list[str]]:
    sibling = await workflow.start_child(SignalWaiter, "sibling", id="sibling")
    chain_result = await workflow.run_child(chain, ["c1", "c2"])
    return [chain_result, await sibling.result()]


@activity.define
async def graph_step(task: GraphTask) -> TaskResult:
    call_counts[task.id] += 1
    return TaskResult("FAILED_STOP" if task.id in failing_steps else "SUCCESS")


@workflow.define
async def call_other_workflow(operation: str) -> None:
    target = workflow.handle("target")
    try:
        await (target.signal("add_message", "go") if operation == "signal" else target.cancel())
    finally:
        await step("cleanup")


@workflow.define
async def later_calls() -> list[str]:
    """Each call after the first step's failure must be reused, unless its input has changed."""
    try:
        await step("a")
    except Failure as error:
        failure = error
    else:
        failure = None
    charge = step.with_options(idempotent=False)
    results = [await charge("charge"), await step("same"), await step("same")]
    results += [await step(f"failed={bool(failure)}"), *await workflow.run_child(chain, ["child"])]
    if failure:
        raise failure
    return results


@workflow.define
async def later_child() -> None:
    try:
        await step("a")
    finally:
        await workflow.run_child(chain, ["child"])
