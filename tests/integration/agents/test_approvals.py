from datetime import timedelta

import pytest
from pydantic_ai import Tool
from pydantic_ai.capabilities import HandleDeferredToolCalls
from pydantic_ai.models.test import TestModel

import perdure
from perdure import workflow
from perdure.integrations.pydantic_ai import ToolApprovals
from perdure.testing import environment
from tests.integration.agents.helpers import create_agent


def create_app(*capabilities):
    refund = Tool(lambda: "refunded", name="refund", requires_approval=True)
    agent = create_agent(TestModel(), tools=[refund], capabilities=capabilities)

    @workflow.define
    class Support(ToolApprovals):
        approval_timeout = timedelta(days=7)

        async def run(self) -> str:
            return (await agent.run("Refund my order")).output

    return agent, Support


@pytest.mark.parametrize(
    ("update", "expected"),
    [
        (("approve_tool_call",), "refunded"),
        (("deny_tool_call", "Too late"), "Too late"),
        (None, "The tool call was not approved in time."),
    ],
)
async def test_a_tool_waits_days_for_a_decision(update, expected):
    agent, support = create_app()
    async with environment(agent, support) as env:
        handle = await env.client.start(support)
        await env.advance(timedelta(days=6))
        [call] = await handle.query(support.list_pending_tool_calls)
        assert (call.name, call.args) == ("refund", {})
        async for item in handle.read_stream("events"):  # The event precedes the decision.
            if item.value["event_kind"] == "deferred_tool_requests":
                assert item.value["requests"]["approvals"][0]["tool_call_id"] == call.id
                break
        with pytest.raises(perdure.UpdateRejected, match="tool call 'other' is not pending"):
            await handle.update(support.approve_tool_call, "other")
        if update:
            await handle.update(update[0], call.id, *update[1:])
        assert await handle.result() == f'{{"refund":"{expected}"}}'
        assert await handle.query(support.list_pending_tool_calls) == []


async def test_a_resume_token_is_sent_once_and_resolved_by_an_update():
    notifications = []

    def notify_manager(ctx, requests, token):
        notifications.append((token, requests.approvals[0].tool_call_id))

    agent, support = create_app(HandleDeferredToolCalls(notify_manager, id="approvals"))
    async with environment(agent, support) as env:
        handle = await env.client.start(support)
        await env.advance(timedelta(days=3))
        [(token, call_id)] = notifications
        assert token.rpartition(":")[0] == handle.id
        await handle.update(support.resolve_external_event, token, {"approvals": {call_id: True}})
        assert await handle.result() == '{"refund":"refunded"}'
        assert len(notifications) == 1
