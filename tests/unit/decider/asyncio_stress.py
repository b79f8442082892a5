"""A workflow that uses every asyncio primitive. As a script, prints the history for each seed."""

import asyncio
import random
import sys

from perdure import ActivityError, activity, workflow
from tests.unit.decider.history_builder import HistoryBuilder


@activity.define
async def step(label: str) -> str:
    return label


async def run_branch(label, step_count=2):
    for number in range(step_count):
        await step(f"{label}.{number}")
    return label


async def sleep_then_clean_up(label):
    try:
        await asyncio.sleep(1_000)
    finally:
        await step(f"{label} cleaned")


@workflow.define
async def use_all_primitives() -> list[str]:
    results = list(await asyncio.gather(*(run_branch(f"gather{n}") for n in range(4))))

    pending = {asyncio.create_task(run_branch(f"wait{n}")) for n in range(6)}
    pending |= {asyncio.create_task(run_branch("late"))}
    while pending:
        done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
        results += [task.result() for task in done]

    pairs, _ = await asyncio.wait([asyncio.gather(step(f"a{n}"), step(f"b{n}")) for n in range(5)])
    results += [pair.result()[0] for pair in pairs]

    results += [(await pair)[1] for pair in asyncio.as_completed(pairs)]

    for earliest in asyncio.as_completed([run_branch(f"bare{n}") for n in range(6)]):
        results.append(await earliest)

    try:
        async with asyncio.TaskGroup() as group:
            for n in range(6):
                group.create_task(sleep_then_clean_up(f"group{n}"))
            await step("in the group")
            raise ActivityError("none", "Stop", "")
    except* ActivityError:
        results.append("aborted")

    queue, lock, semaphore = asyncio.Queue(2), asyncio.Lock(), asyncio.Semaphore(2)
    start_event = asyncio.Event()

    async def produce_item(n):
        await start_event.wait()
        async with semaphore:
            await queue.put(await step(f"item{n}"))

    async def consume_item():
        async with lock:
            results.append(await step(await queue.get()))

    gathered = asyncio.gather(*map(produce_item, range(4)), *(consume_item() for _ in range(4)))
    await asyncio.sleep(1)
    start_event.set()
    await gathered

    for n in range(3):
        shielded = asyncio.ensure_future(run_branch(f"shielded{n}"))
        try:
            async with asyncio.timeout(5):
                await asyncio.wait_for(asyncio.shield(shielded), 3)
        except TimeoutError:
            results.append("timed out")
        results.append(await shielded)

    return [*results, str(workflow.uuid()), str(workflow.random().random()), str(workflow.now())]


def run_with_seed(seed, verify):
    generator = random.Random(seed)
    run = HistoryBuilder(use_all_primitives, verify=verify)
    while "the workflow's return" not in run.decide():
        for _ in range(generator.randint(1, 4)):
            if run.timers and (not run.activities or generator.random() < 0.2):
                run.fire_timer(min(run.timers, key=lambda key: run.timers[key].start_to_fire_ms))
            elif run.activities:
                key = generator.choice(list(run.activities))
                run.complete_activity(key, run.activities[key].input[2:-2])
    run.cached_replay.close()
    return run


if __name__ == "__main__":
    padding = [object() for _ in range(random.randrange(1_000))][::3]  # shifts object addresses
    for seed in sys.argv[1:]:
        print(run_with_seed(int(seed), verify=False).events)
