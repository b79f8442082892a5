from contextvars import ContextVar

from perdure import workflow
from tests.unit.decider.asyncio_stress import step

stage = ContextVar("stage", default="unset")


def test_a_predicate_runs_in_the_context_of_its_caller(start_run):
    @workflow.define
    async def wait_for_stage():
        stage.set("review")
        await workflow.wait_until(lambda: stage.get() == "review" and stage.set("approved"))
        return stage.get()

    run = start_run(wait_for_stage)
    run.decide()
    assert run.result == "approved"


def test_eviction_unwinds_a_task_and_a_generator_in_their_own_context(start_run):
    restored_values = []

    async def yield_in_stage():
        token = stage.set("generator")
        try:
            yield
        finally:
            stage.reset(token)
            restored_values.append(stage.get())

    @workflow.define
    async def wait_in_stage():
        token = stage.set("task")
        try:
            await anext(yield_in_stage())
            await step("wait")
        finally:
            stage.reset(token)
            restored_values.append(stage.get())

    run = start_run(wait_in_stage, verify=False)
    run.decide()
    run.cached_replay.close()
    assert restored_values == ["unset", "task"]
