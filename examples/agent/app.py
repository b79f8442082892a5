"""A support chat with streamed tokens, a tool and an approval. Kill it mid-answer, and restart it.

python examples/agent/app.py [--model anthropic:claude-sonnet-5-5] [--port 8000]
"""

import argparse
import asyncio
import json
import re
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Any

import uvicorn
from fastapi import Body, FastAPI, Header, HTTPException
from fastapi.responses import FileResponse
from fastapi.sse import EventSourceResponse, ServerSentEvent
from pydantic_ai import Agent, AgentRunError
from pydantic_ai.messages import ModelMessage, ToolReturnPart
from pydantic_ai.models import infer_model
from pydantic_ai.models.function import AgentInfo, DeltaToolCall, FunctionModel

import perdure
from perdure import activity, workflow
from perdure.integrations.pydantic_ai import PerdureDurability, ToolApprovals

TOKEN_INTERVAL_S = 0.08


async def stream_offline_answer(messages: list[ModelMessage], _: AgentInfo) -> AsyncIterator[Any]:
    """A scripted model, so that the example needs no network and no key."""
    part = messages[-1].parts[-1]
    content = str(getattr(part, "content", ""))
    if isinstance(part, ToolReturnPart):
        text = f"{content} Is there anything else that I can do for you today?"
    elif order_number := re.search(r"\d+", content):
        tool = "refund_order" if "refund" in content.lower() else "get_order"
        yield {0: DeltaToolCall(tool, json.dumps({"order_id": order_number[0]}))}
        return
    else:
        text = (
            'I am a scripted model. Ask me "Where is order 7?" to see a tool call, or "Refund '
            'order 7" to see an approval. You can also kill this server while I am answering: '
            "start it again, and the answer begins again on this page, with nothing else repeated."
        )
    for token in re.findall(r"\S+\s*", text):
        await asyncio.sleep(TOKEN_INTERVAL_S)
        yield token


agent = Agent(
    FunctionModel(stream_function=stream_offline_answer),
    name="support",
    instructions="You are the support agent of a shop. Be brief.",
    capabilities=[PerdureDurability(tool_options={"refund_order": {"timeout": 30}})],
)


@agent.tool_plain
def get_order(order_id: str) -> str:
    """Returns the status of an order."""
    return f"Order {order_id} was shipped yesterday."


@agent.tool_plain(requires_approval=True)
def refund_order(order_id: str) -> str:
    """Refunds an order in full."""
    print(f"refunded order {order_id} with key {activity.info().idempotency_key}", flush=True)
    return f"Order {order_id} is refunded."


@workflow.define
class Chat(ToolApprovals):
    def __init__(self) -> None:
        self.prompts: list[tuple[str, str | None]] = []

    async def run(self, history: list[ModelMessage] | None = None) -> None:
        while self.prompts or not workflow.info().continue_as_new_advised:
            await workflow.wait_until(lambda: self.prompts)
            text, model = self.prompts.pop(0)
            workflow.write_stream("events", {"event_kind": "prompt", "text": text})
            try:
                result = await agent.run(text, model=model, message_history=history)
                history = result.all_messages()
            except (AgentRunError, perdure.ActivityError) as error:
                workflow.write_stream("events", {"event_kind": "error", "text": str(error)})
        workflow.continue_as_new(history)

    @workflow.signal
    def add_prompt(self, text: str, model: str | None) -> None:
        self.prompts.append((text, model))


@asynccontextmanager
async def open_engine(api: FastAPI) -> AsyncIterator[None]:
    async with perdure.embedded(agent, Chat) as api.state.client:
        yield


api = FastAPI(lifespan=open_engine)
api.state.model = None


async def open_chat(chat_id: str) -> perdure.Handle[None]:
    return await api.state.client.start(Chat, id=f"chat-{chat_id}", if_exists="attach")


@api.get("/")
def get_page() -> FileResponse:
    return FileResponse(Path(__file__).with_name("index.html"))


@api.post("/chats/{chat_id}/prompts")
async def add_prompt(chat_id: str, text: Annotated[str, Body(embed=True, min_length=1)]) -> None:
    await (await open_chat(chat_id)).signal(Chat.add_prompt, text, api.state.model)


@api.post("/chats/{chat_id}/decisions")
async def decide_tool_call(
    chat_id: str, call_id: Annotated[str, Body()], is_approved: Annotated[bool, Body()]
) -> None:
    update = Chat.approve_tool_call if is_approved else Chat.deny_tool_call
    try:
        await (await open_chat(chat_id)).update(update, call_id)
    except perdure.UpdateRejected as error:
        raise HTTPException(409, str(error)) from None


@api.get("/chats/{chat_id}/events", response_class=EventSourceResponse)
async def stream_events(
    chat_id: str, last_event_id: Annotated[str | None, Header()] = None
) -> AsyncIterable[ServerSentEvent]:
    async for item in (await open_chat(chat_id)).read_stream("events", after=last_event_id):
        event = "reset" if item.is_reset else None
        yield ServerSentEvent(data=item.value, event=event, id=item.cursor)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", help="a pydantic-ai model name; by default, a scripted model")
    parser.add_argument("--port", type=int, default=8000)
    arguments = parser.parse_args()
    if arguments.model:
        try:
            infer_model(arguments.model)
        except (ImportError, RuntimeError, ValueError) as error:
            parser.error(f"--model {arguments.model}: {error}")
    api.state.model = arguments.model
    uvicorn.run(api, host="127.0.0.1", port=arguments.port, timeout_graceful_shutdown=1)
