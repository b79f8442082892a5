"""pydantic-ai's own suite for durable engines. A recovery is a fork, which replays the history."""

import contextlib

import pytest
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun
from pydantic_ai.exceptions import UserError

from perdure import workflow
from perdure.integrations.pydantic_ai import PerdureDurability
from perdure.testing import environment


class PerdureEngine:
    name = "Perdure"

    def __init__(self, exit_stack):
        self._exit_stack = exit_stack

    def durability(self):
        return PerdureDurability()

    async def run(self, agent, prompt):
        @workflow.define
        async def run_agent(prompt: str) -> tuple[bool, str]:
            try:
                return False, (await agent.run(prompt)).output
            except UserError as error:
                return True, str(error)

        self._env = await self._exit_stack.enter_async_context(environment(agent, run_agent))
        return await self._read_run(await self._env.client.start(run_agent, prompt))

    async def recover(self, run, *, after=None):
        handle = self._env.client.handle(run.id)
        history = await handle.history()
        completions = [event for event in history if event.type == "ActivityTaskCompleted"]
        last_kept = completions[(after or 0) - 1] if completions else history[0]
        return await self._read_run(await handle.fork(last_kept.id))

    async def _read_run(self, handle):
        is_refused, text = await handle.result()
        history = await handle.history()

        def list_activities(event_type):
            ids = sorted(event.scheduled_event_id for event in history if event.type == event_type)
            return [history[id - 1].activity.name.partition("__")[2] for id in ids]

        return EngineRun(
            handle.id,
            UserError(text) if is_refused else text,
            units=list_activities("ActivityTaskCompleted"),
            failed=list_activities("ActivityTaskFailed"),
        )


class TestPerdure(DurableEngineSuite):
    @pytest.fixture(autouse=True)
    def require_every_case(self, monkeypatch):
        monkeypatch.setenv("PYDANTIC_AI_REQUIRE_CONFORMANCE_EXTRAS", "1")

    @pytest.fixture
    def anyio_backend(self):
        return "asyncio"

    @pytest.fixture
    async def engine(self):
        async with contextlib.AsyncExitStack() as exit_stack:
            yield PerdureEngine(exit_stack)
