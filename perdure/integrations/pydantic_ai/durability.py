"""The capability that makes a pydantic-ai agent durable."""

from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Mapping
from contextlib import aclosing, asynccontextmanager
from datetime import datetime
from typing import Any, Literal, cast, get_args

from pydantic_ai import durable_exec as library
from pydantic_ai._genai_prices import fill_response_cost
from pydantic_ai.agent import AbstractAgent, AgentRunResult, EventStreamHandler
from pydantic_ai.capabilities import (
    AbstractCapability,
    CapabilityOrdering,
    CombinedCapability,
    Instrumentation,
    WrapRunHandler,
)
from pydantic_ai.exceptions import AgentRunError, UserError
from pydantic_ai.messages import AgentStreamEvent, ModelResponse, ModelResponseStreamEvent
from pydantic_ai.models import Model, ModelResolutionContext, infer_model
from pydantic_ai.settings import ModelSettings
from pydantic_ai.tools import AgentDepsT, DeferredToolRequests, DeferredToolResults, RunContext

from perdure import activity, workflow
from perdure.decider.guard.unguarded import call_unguarded
from perdure.integrations.pydantic_ai import approvals, credentials, streaming
from perdure.integrations.pydantic_ai.backend import ActivityBackend, attempt_secrets
from perdure.integrations.pydantic_ai.codec import get_adapter
from perdure.integrations.pydantic_ai.determinism import install_patches, is_in_workflow
from perdure.integrations.pydantic_ai.transports import ENGINE_SPEC, FIELD_TYPES
from perdure.shared.definitions import discovery
from perdure.shared.definitions.activities import CallOptions, apply_options
from perdure.shared.definitions.wrappers import has_type
from perdure.shared.payloads.failures import register_run_failure
from perdure.shared.protocol.limits import check_name
from perdure.shared.protocol.value_types import ActivitySpec

_MODEL_EVENT_TYPES = get_args(ModelResponseStreamEvent)[0]


class _ReplayScope(AbstractCapability[Any]):
    """Omits the spans and the metrics of replayed work, including the span of the whole run."""

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="outermost", wraps=[Instrumentation])

    async def wrap_run(
        self, ctx: RunContext[Any], *, handler: WrapRunHandler
    ) -> AgentRunResult[Any]:
        if not is_in_workflow():
            return await handler()
        with library.replay_scope(is_replaying=workflow.is_replaying):
            return await handler()


class PerdureDurability(library.BaseDurabilityCapability[AgentDepsT]):
    """In a workflow, runs each model request, tool call and MCP call of an agent as an activity.

    `options` are the activity options of them all. `model_options` override those for model
    requests, and `tool_options` for the tools that it names. Events are written to `stream`.
    """

    engine_spec = ENGINE_SPEC
    _records_wrapper_toolset_leaves = True
    _times_streamed_responses = True

    def __init__(
        self,
        *,
        stream: str | None = "events",
        options: CallOptions | None = None,
        model_options: CallOptions | None = None,
        tool_options: Mapping[str, CallOptions] | None = None,
        name: str | None = None,
        models: Mapping[str, Model] | None = None,
        event_stream_handler: EventStreamHandler[AgentDepsT] | None = None,
        run_context_type: type[library.DurableRunContext[Any]] = library.DurableRunContext,
    ) -> None:
        super().__init__(models=models, event_stream_handler=event_stream_handler, name=name)
        self._stream = stream if stream is None else check_name("a stream's name", stream)
        self._options = options or {}
        self._model_options = self._options | (model_options or {})
        self._tool_options = dict(tool_options or {})
        for checked_options in (self._options, self._model_options, *self._tool_options.values()):
            apply_options(ActivitySpec(""), checked_options)
        self._context_type = run_context_type
        self._inferred_models: dict[str, Model] = {}
        self._payload_types = list(FIELD_TYPES.values())
        install_patches()

    @property
    def in_durable_context(self) -> bool:
        return is_in_workflow()

    # Binding

    def for_agent(self, agent: AbstractAgent[AgentDepsT, Any]) -> AbstractCapability[AgentDepsT]:
        return CombinedCapability([_ReplayScope(), super().for_agent(agent)])

    def _check_bindable(self) -> None:
        if is_in_workflow():
            raise UserError(
                "an agent with PerdureDurability cannot be created in a workflow, because workers "
                "need its activities; create it at the top level of a module of the app"
            )

    def _bind_to_agent(self, agent: AbstractAgent[AgentDepsT, Any]) -> None:
        config = library.RoleBasedOperationConfig[CallOptions](
            model=self._model_options,
            event=self._options,
            capability=self._options,
            tool=self._options,
            resolve_tool=self._resolve_tool_options,
        )
        self._backend = ActivityBackend(
            agent, self.name, config, self._context_type, self._list_credentials
        )
        if self._event_stream_handler is not None:
            self._bound_event_operation = self._bind_event_operation(self._backend)
        super()._bind_to_agent(agent)

    def get_durable_operation_backend(self) -> ActivityBackend:
        return self._backend

    def _typed_result_codec(self, result_type: object) -> Any:
        self._payload_types.append(result_type)
        return super()._typed_result_codec(result_type)

    def _load_activities(self) -> list[Any]:
        """Also compiles their schemas, which in a workflow could trigger the watchdog."""
        for payload_type in self._payload_types:
            get_adapter(payload_type)
        return list(self._backend.registrations())

    def _list_credentials(self) -> list[str]:
        models = list(self._registered_models.values())
        return credentials.list_configured_credentials(self._backend.agent, models)

    def _resolve_tool_options(
        self, operation_id: object, tool: Any, name: str
    ) -> CallOptions | Literal[False]:
        metadata = (tool and tool.tool_def.metadata) or {}
        if not isinstance(options := metadata.get("perdure", {}), dict):
            raise UserError(
                f"the metadata 'perdure' of tool {name!r} is {options!r}; expected a dict of "
                "activity options. To run a tool in the workflow, define it with durable=False"
            )
        return self._options | cast(CallOptions, options) | self._tool_options.get(name, {})

    # In the workflow

    async def resolve_model_id(
        self, ctx: ModelResolutionContext[AgentDepsT], *, model_id: str
    ) -> Model | None:
        """A workflow needs a named model only for its profile, so all runs share one."""
        model = await super().resolve_model_id(ctx, model_id=model_id)
        if model is not None or not is_in_workflow():
            return model
        if model_id not in self._inferred_models:
            self._inferred_models[model_id] = call_unguarded(infer_model, model_id)
        return self._inferred_models[model_id]

    def get_run_clock(self) -> Callable[[], datetime] | None:
        return workflow.now if is_in_workflow() else None

    async def _replay_stable_token(self, ctx: RunContext[AgentDepsT]) -> str:
        return workflow.uuid().hex

    async def _patched(self, patch_id: str) -> bool:
        return workflow.patched(patch_id)

    def _rolls_up_child_workflow_usage(self) -> bool:
        return True

    def external_event_waiter(self) -> approvals.UpdateWaiter:
        return approvals.UpdateWaiter()

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[AgentDepsT], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        if is_in_workflow() and requests.approvals and (instance := approvals.find_approvals()):
            return await approvals.wait_for_approvals(instance, requests)
        return None

    @property
    def has_wrap_run_event_stream(self) -> bool:
        return super().has_wrap_run_event_stream or (bool(self._stream) and is_in_workflow())

    async def wrap_run_event_stream(
        self, ctx: RunContext[AgentDepsT], *, stream: AsyncIterable[AgentStreamEvent]
    ) -> AsyncIterable[AgentStreamEvent]:
        """Writes every event but the model's, which its activity has written."""
        events = super().wrap_run_event_stream(ctx, stream=stream)
        name = self._stream if is_in_workflow() else None
        async with aclosing(cast(AsyncGenerator[AgentStreamEvent], events)):
            async for event in events:
                if name and not isinstance(event, _MODEL_EVENT_TYPES):
                    streaming.write_event(workflow.write_stream, name, event)
                yield event

    # In an activity

    def _model_stream_event_handler(self) -> EventStreamHandler[AgentDepsT] | None:
        handler, name = super()._model_stream_event_handler(), self._stream
        if name is None:
            return handler

        async def write_events(events: AsyncIterable[AgentStreamEvent]) -> AsyncIterator[Any]:
            async for event in events:
                streaming.write_event(activity.write_stream, name, event)
                yield event

        async def handle_events(ctx: RunContext[AgentDepsT], events: AsyncIterable[Any]) -> None:
            written_events = write_events(events)
            if handler is not None:
                await handler(ctx, written_events)
            async for _ in written_events:
                pass

        return handle_events

    def _stamp_response(self, response: ModelResponse, messages: list[Any]) -> None:
        """Records the cost with the response, as a replay may have newer prices."""
        fill_response_cost(response)

    @asynccontextmanager
    async def _durable_model_scope(
        self, model_id: str | None, run_context: RunContext[AgentDepsT], *, serving: bool = False
    ) -> AsyncGenerator[tuple[Model, RunContext[AgentDepsT]]]:
        async with super()._durable_model_scope(model_id, run_context, serving=serving) as scope:
            model, context = scope
            is_buffered = serving and not streaming.can_stream(model)
            yield streaming.BufferedModel(model) if is_buffered else model, context

    async def _unit_request_settings(
        self, ctx: RunContext[AgentDepsT], model: Model
    ) -> ModelSettings | None:
        """Turns off the retries of the provider's client, which would multiply the activity's."""
        settings = await super()._unit_request_settings(ctx, model) or ModelSettings()
        attempt_secrets.get().extend(credentials.list_request_secrets(model, settings))
        leaves = credentials.list_leaf_models(model)
        if all("max_retries" in leaf._unsupported_settings() for leaf in leaves):
            return settings
        return settings | ModelSettings(max_retries=0)


def _list_activities(value: object) -> list[Any]:
    if has_type(value, AbstractAgent) and (found := PerdureDurability.from_agent(cast(Any, value))):
        return found._load_activities()
    return []


discovery.definition_finders.append(_list_activities)
register_run_failure(AgentRunError)
