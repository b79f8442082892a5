"""A crash while a tool waits for approval, and a deploy that changes the instructions."""

import perdure
from tests.integration.agents.helpers import get_text, read_events
from tests.support.polling import wait_until

APP_SOURCE = """
from pydantic_ai import Agent
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

from perdure import workflow
from perdure.integrations.pydantic_ai import PerdureDurability, ToolApprovals


async def stream_answer(messages, info):
    print("model call", len(messages))
    if len(messages) == 1:
        yield {0: DeltaToolCall("search", '{"tags": ["a", "b", "c", "d"]}')}
    elif len(messages) == 3:
        yield {0: DeltaToolCall("refund", "{}")}
    else:
        yield info.instructions


model = FunctionModel(stream_function=stream_answer)
agent = Agent(model, name="support", instructions="VERSION", capabilities=[PerdureDurability()])


@agent.tool_plain(description="Searches, in VERSION")
def search(tags: set[str]) -> None:
    print("tool call search")


@agent.tool_plain(requires_approval=True)
def refund() -> None:
    print("tool call refund")


@workflow.define
class Support(ToolApprovals):
    async def run(self) -> str:
        return (await agent.run("Refund my order")).output
"""


async def test_a_new_build_repeats_no_finished_call(processes, service_env, tmp_path):
    def start_members(version):
        (path := tmp_path / version / "support.py").parent.mkdir()
        path.write_text(APP_SOURCE.replace("VERSION", version))
        return processes.start("node", path, "--role=decider", "--role=worker")

    processes.start_coordinator()
    members = start_members("first")
    settings = {name.removeprefix("PERDURE_").lower(): url for name, url in service_env.items()}
    async with perdure.connect(**settings) as client:
        handle = await client.start("Support")
        [call] = await wait_until(lambda: handle.query("list_pending_tool_calls"))
        members.kill()
        start_members("second")
        await handle.update("approve_tool_call", call["id"])
        assert await handle.result() == "second"
        assert "".join(map(get_text, await read_events(handle))) == "second"
    calls = ["model call 1", "model call 3", "model call 5", "tool call search", "tool call refund"]
    assert [processes.read_logs().count(call) for call in calls] == [1] * 5
