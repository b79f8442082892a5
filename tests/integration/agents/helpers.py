from pydantic_ai import Agent

from perdure import Retry, workflow
from perdure.integrations.pydantic_ai import PerdureDurability

FAST_RETRY = Retry(attempts=3, initial=0.01)


def create_agent(model, *, capabilities=(), durability=None, **options):
    durability = PerdureDurability(**{"options": {"retry": FAST_RETRY}} | (durability or {}))
    return Agent(model, name="support", capabilities=[*capabilities, durability], **options)


def define_workflow(agent, **run_options):
    @workflow.define
    async def answer(prompt: str) -> str:
        return (await agent.run(prompt, **run_options)).output

    return answer


async def list_scheduled_activities(handle):
    history = await handle.history()
    return [event.activity for event in history if event.type == "ActivityTaskScheduled"]


async def read_events(handle, stream="events"):
    return [item.value async for item in handle.read_stream(stream)]


def get_text(event):
    """Returns the text that a stream's event adds to the answer."""
    match event:
        case {"event_kind": "part_start", "part": {"part_kind": "text", "content": text}}:
            return text
        case {"event_kind": "part_delta", "delta": {"content_delta": text}}:
            return text
    return ""
