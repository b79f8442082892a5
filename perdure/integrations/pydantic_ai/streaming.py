"""Writes an agent's events to a stream, whether or not its model can stream."""

from collections.abc import AsyncGenerator, Callable
from contextlib import asynccontextmanager
from typing import Any

from pydantic_ai.messages import AgentStreamEvent, ModelMessage
from pydantic_ai.models import (
    CompletedStreamedResponse,
    Model,
    ModelRequestParameters,
    StreamedResponse,
)
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings
from pydantic_ai.tools import RunContext
from pydantic_core import PydanticSerializationError

from perdure.integrations.pydantic_ai.codec import get_adapter
from perdure.integrations.pydantic_ai.credentials import list_leaf_models
from perdure.shared.errors import PayloadError


def write_event(write: Callable[[str, Any], None], stream: str, event: AgentStreamEvent) -> None:
    """An event that no item can hold, such as a large image, does not fail the agent."""
    adapter = get_adapter(AgentStreamEvent)
    try:
        item = adapter.dump_python(event, mode="json", exclude_none=True)
        if item["event_kind"] == "part_delta" and "origin" in item:  # It would be half of the item.
            item["run_id"] = item.pop("origin")["run_id"]
        write(stream, item)
    except (PayloadError, PydanticSerializationError) as error:
        write(stream, {"event_kind": "omitted", "kind": event.event_kind, "reason": str(error)})


def can_stream(model: Model) -> bool:
    return all(
        type(leaf).request_stream is not Model.request_stream
        and getattr(leaf, "stream_function", True) is not None  # of a `FunctionModel`
        for leaf in list_leaf_models(model)
    )


class BufferedModel(WrapperModel):
    """Answers a streamed request with an ordinary one, and one event for each whole part."""

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncGenerator[StreamedResponse]:
        response = await self.wrapped.request(messages, model_settings, model_request_parameters)
        yield CompletedStreamedResponse(
            response, model_request_parameters=model_request_parameters, replay_events=True
        )
