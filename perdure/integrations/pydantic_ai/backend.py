"""Defines one activity for each operation of an agent, and calls it from the workflow."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any, cast

from pydantic_ai import durable_exec as library
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.durable_exec._run_context import restore_tracer
from pydantic_ai.durable_exec._toolset import record_child_workflow_usage
from pydantic_ai.durable_exec._utils import has_retry_on_model_errors

from perdure import activity
from perdure.integrations.pydantic_ai import credentials
from perdure.integrations.pydantic_ai.errors import classify_error, rebuild_error
from perdure.integrations.pydantic_ai.transports import (
    ENGINE_SPEC,
    Transport,
    Transports,
    dump_field,
)
from perdure.shared.definitions.activities import CallOptions
from perdure.shared.errors import ActivityError

type Operation = library.DurableOperation[Any, Any, Any]

# The secrets that the current attempt has sent to a provider, which may repeat them in an error.
attempt_secrets: ContextVar[list[str]] = ContextVar("attempt_secrets")


@dataclass
class Request:
    """An activity's input. Replay by another build compares only the first two fields.

    So a deploy can change instructions, tool descriptions and settings while a run is open.
    """

    tool: str | None
    prompt_digest: str | None
    retries_model_errors: bool = field(compare=False)
    context: dict[str, Any] = field(compare=False)
    params: dict[str, Any] = field(compare=False)


class ActivityBackend(library.RegisteredOperationBackend[CallOptions]):
    def __init__(
        self,
        agent: AbstractAgent[Any, Any],
        name: str,
        config: library.RoleBasedOperationConfig[CallOptions],
        context_type: type[library.DurableRunContext[Any]],
        list_credentials: Callable[[], list[str]],
    ) -> None:
        namer = library.JournalOperationNamer(name)
        super().__init__(namer=namer, config=config, parameter_transports=Transports())
        self.agent, self.context_type, self.list_credentials = agent, context_type, list_credentials

    def register(
        self, operation: Operation, *, name: str, config: CallOptions
    ) -> tuple[BoundOperation, Sequence[Callable[..., object]]]:
        bound_operation = BoundOperation(self, operation, name, config)
        return bound_operation, [bound_operation.definition]

    def execution_attempt(self) -> int:
        return activity.info().attempt


class BoundOperation(library.BoundDurableOperation[Any, Any, Any]):
    def __init__(
        self, backend: ActivityBackend, operation: Operation, name: str, options: CallOptions
    ) -> None:
        self._backend, self._operation = backend, operation
        self._transport = cast(Transport, operation.parameter_transport)
        # A capability's hook can return the request, with its settings.
        self._returns_settings = operation.config_role == "capability"

        async def run_operation(request: Request, deps: Any) -> Any:
            return await self._run_attempt(request, deps)

        if (deps_type := backend.agent.deps_type) not in (object, type(None)):
            run_operation.__annotations__["deps"] = deps_type
        self.definition = activity.define(name=name, **options)(run_operation)

    @property
    def operation(self) -> Operation:
        return self._operation

    async def __call__(self, params: Any, *, config: Any = None) -> Any:
        definition = self.definition.with_options(**config) if config else self.definition
        deps = self._transport.get_context(params).deps
        try:
            result = await definition(self._build_request(params), deps)
        except ActivityError as error:
            if rebuilt := rebuild_error(error):
                raise rebuilt from error
            raise
        if self._returns_settings:
            credentials.restore_credentials(result, self._backend.list_credentials)
        return self._operation.result_codec.load(result)

    def _build_request(self, params: Any) -> Request:
        context, fields = self._transport.get_context(params), self._transport.dump(params)
        credentials.replace_credentials(fields, self._backend.list_credentials)
        context_fields = self._backend.context_type.serialize_run_context(context)
        for name in ("_run_span", "_tool_call_span"):  # A span's id differs in each replay.
            context_fields.pop(name, None)
        prompt, capability = context.prompt, context.root_capability
        digest = blake2b(ascii(prompt).encode(), digest_size=8) if type(prompt) is str else None
        return Request(
            fields.get("name"),
            digest and digest.hexdigest(),
            not (capability and has_retry_on_model_errors(capability)),
            dump_field("run context", context_fields),
            fields,
        )

    async def _run_attempt(self, request: Request, deps: Any) -> Any:
        attempt_secrets.set(secrets := self._backend.list_credentials())
        try:
            return await self._call_handler(request, deps)
        except Exception as error:
            redact, is_retried = credentials.build_redactor(secrets), request.retries_model_errors
            classified = classify_error(error, redact, retries_model_errors=is_retried)
        raise classified  # outside the handler, so that the original error is not its context

    async def _call_handler(self, request: Request, deps: Any) -> Any:
        backend, operation = self._backend, self._operation
        context = backend.context_type.restore(
            request.context, deps=deps, agent=backend.agent, engine_spec=ENGINE_SPEC
        )
        restore_tracer(context, backend.agent)
        credentials.restore_credentials(request.params, backend.list_credentials)
        with library.durable_unit_scope():
            call = operation.handler(self._transport.load(request.params, runtime=context))
            if isinstance(operation.operation_id, library.ToolsetCallToolId):
                call = record_child_workflow_usage(context, call)  # of agents that the tool runs
            result = operation.result_codec.dump(await call)
        if self._returns_settings:
            credentials.replace_credentials(result, backend.list_credentials)
        return result
