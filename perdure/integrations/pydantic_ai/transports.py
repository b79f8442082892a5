"""Converts the parameters of each of the library's operations to JSON values, and back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pydantic_ai import durable_exec as library
from pydantic_ai.durable_exec import DurabilityEngineSpec
from pydantic_ai.exceptions import UserError
from pydantic_ai.messages import AgentStreamEvent, ModelMessage, ModelResponse, UserContent
from pydantic_ai.models import ModelRequestContext, ModelRequestParameters
from pydantic_ai.tools import RunContext, ToolDefinition
from pydantic_ai.toolsets import FunctionToolset
from pydantic_ai.workspaces import WorkspaceRef
from pydantic_core import PydanticSerializationError

from perdure.integrations.pydantic_ai.codec import CODEC

type Fields = dict[str, Any]

ENGINE_SPEC = DurabilityEngineSpec(
    engine_name="Perdure",
    durable_unit_noun="activity",
    durable_unit_plural="activities",
    durable_container_noun="workflow",
    codec=CODEC,
    serialization_failure=lambda error: UserError(f"the result cannot be stored as JSON: {error}"),
    toolset_lifecycles={
        "function": "enter-outside-durable",
        "mcp": "enter-outside-durable",
        "dynamic": "enter-never",
    },
    unsupported_runtime_toolset_kinds=frozenset({"function", "mcp", "dynamic"}),
    tool_config_key="perdure",
    thread_wakeable_loop=False,
    _records_unit_failures=True,
)

# Any other field is a JSON value. As `ModelSettings`, a provider's own settings would be dropped.
FIELD_TYPES: Fields = {
    "messages": list[ModelMessage],
    "model_request_parameters": ModelRequestParameters,
    "prompt": str | list[UserContent] | None,
    "response": ModelResponse,
    "tool_def": ToolDefinition | None,
    "event": AgentStreamEvent,
    "call": library.WorkspaceCall,
    "ref": WorkspaceRef | None,
}
_CONVERSATION_FIELDS = ("prompt", "messages")  # The library omits these from a run context.
_REQUEST_FIELDS = ("model_settings", "model_request_parameters", "streaming", "messages")


@dataclass(frozen=True)
class Transport:
    """`flatten` returns an operation's fields. `build` takes them, with the restored context."""

    build: Callable[..., Any]
    flatten: Callable[[Any], Fields] = vars
    context_field: str = "run_context"

    def get_context(self, params: Any) -> RunContext[Any]:
        context: RunContext[Any] = getattr(params, self.context_field)
        return context

    def dump(self, params: Any) -> Fields:
        fields = self.flatten(params)
        return {
            name: dump_field(name, fields[name]) for name in fields if name != self.context_field
        }

    def load(self, payload: Fields, *, runtime: object) -> Any:
        fields = {name: _load_field(name, value) for name, value in payload.items()}
        return self.build(**fields, **{self.context_field: runtime})


def dump_field(name: str, value: object) -> Any:
    """`messages` is one JSON string, so that no codec traverses a long conversation again."""
    dump = CODEC.dump_text if name == "messages" else CODEC.dump_reproducibly  # They have no sets.
    try:
        return dump(FIELD_TYPES.get(name, Any), value)
    except PydanticSerializationError as error:
        raise UserError(f"the {name} of an agent's activity is not JSON: {error}") from None


def _load_field(name: str, value: Any) -> Any:
    load = CODEC.load_text if name == "messages" else CODEC.load
    return load(FIELD_TYPES[name], value) if name in FIELD_TYPES else value


def _create_tool_transport(toolset: Any) -> Transport:
    def flatten_params(params: library.ToolsetCallToolParams) -> Fields:
        tool: Any = params.tool
        fields = {"name": params.name, "tool_args": params.tool_args, "tool_def": tool.tool_def}
        if isinstance(toolset, FunctionToolset):
            fields["original_name"] = tool.original_name
            if toolset.tools[tool.original_name or params.name].takes_ctx:
                fields |= {name: getattr(params.ctx, name) for name in _CONVERSATION_FIELDS}
        return fields

    def build_params(
        name: str, tool_args: Fields, tool_def: ToolDefinition, ctx: Any, **fields: Any
    ) -> library.ToolsetCallToolParams:
        for field_name in fields.keys() & _CONVERSATION_FIELDS:
            vars(ctx)[field_name] = fields.pop(field_name)
            ctx._expose_field(field_name)
        try:
            tool = toolset.tool_for_tool_def(tool_def, ctx=ctx, **fields)
        except KeyError:
            raise UserError(f"this worker's toolset {toolset.id!r} has no tool {name!r}") from None
        return library.ToolsetCallToolParams(name, tool_args=tool_args, ctx=ctx, tool=tool)

    return Transport(build_params, flatten_params, "ctx")


def _flatten_compaction(params: library.ModelCompactMessagesParams) -> Fields:
    request = {name: getattr(params.request_context, name) for name in _REQUEST_FIELDS}
    return {"model_id": params.model_id, "instructions": params.instructions} | request


def _build_compaction(streaming: bool, **fields: Any) -> library.ModelCompactMessagesParams:
    request: Any = {name: fields.pop(name) for name in _REQUEST_FIELDS if name in fields}
    context = ModelRequestContext(**request | {"model": None})  # The handler sets the model.
    context.model_id, context.streaming = fields["model_id"], streaming
    return library.ModelCompactMessagesParams(request_context=context, **fields)


class Transports(library.ParameterTransports):
    _function_args_round_trip = True

    def model_request(self, result_type: object) -> Transport:
        return Transport(library.ModelRequestParams)

    def compact_messages(self) -> Transport:
        return Transport(_build_compaction, _flatten_compaction)

    def cancel_suspended_response(self) -> Transport:
        return Transport(library.ModelCancelSuspendedResponseParams)

    def event_stream_handler(self) -> Transport:
        return Transport(library.EventStreamHandlerParams)

    def capability_operation(self, declaration: object) -> Transport:
        return Transport(library.CapabilityOperationParams)

    def workspace_call(self) -> Transport:
        return Transport(library.WorkspaceCallParams)

    def function_call(self, toolset: object) -> Transport:
        return _create_tool_transport(toolset)

    def get_tools(self, toolset: object) -> Transport:
        return Transport(library.ToolsetGetToolsParams, context_field="ctx")

    def dynamic_call(self, toolset: object) -> Transport:
        return Transport(library.DynamicToolsetCallToolParams, context_field="ctx")

    mcp_call = function_call
    get_instructions = dynamic_get_tools = get_tools

    async def prepare_function_call(
        self, toolset: FunctionToolset[Any], params: library.ToolsetCallToolParams
    ) -> library.ToolsetCallToolParams:
        return await library.revalidate_function_call(toolset, params, engine_spec=ENGINE_SPEC)
