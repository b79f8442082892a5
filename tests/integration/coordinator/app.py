import asyncio

from perdure import activity, workflow

started_values = []


@activity.define
async def record_start(value: int) -> int:
    started_values.append(value)
    return value


@workflow.define
async def run_one_activity(value: int, priority: int = 0) -> int:
    return await record_start.with_options(priority=priority)(value)


@workflow.define
async def fan_out(count: int) -> int:
    return sum(await asyncio.gather(*map(record_start, range(count))))


@activity.define
async def uppercase(text: str) -> str:
    return text.upper()


@workflow.define
async def uppercase_all(texts: list[str]) -> list[str]:
    return await asyncio.gather(*map(uppercase, texts))


@workflow.define
async def loop_forever() -> None:
    while True:
        await record_start(0)


@workflow.define
async def sleep_for(seconds: float) -> float:
    start_time = workflow.now()
    await asyncio.sleep(seconds)
    return (workflow.now() - start_time).total_seconds()


@workflow.define
class Collector:
    def __init__(self) -> None:
        self.values = []

    async def run(self, count: int) -> list[int]:
        await workflow.wait_until(lambda: len(self.values) >= count)
        return self.values

    @workflow.signal
    def add(self, value: int) -> None:
        self.values.append(value)


@workflow.define
async def send_signals(receiver: str, count: int) -> None:
    for value in range(count):
        await workflow.handle(receiver).signal("add", value)
