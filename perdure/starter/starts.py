"""Builds a start request from a call, checks it and sends it."""

from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any, TypedDict, get_args

from msgspec.structs import replace

from perdure.shared.definitions import (
    WorkflowDefinition,
    check_priority,
    prepare_start,
    resolve_handler,
    to_ms,
)
from perdure.shared.errors import AlreadyStarted, PayloadError
from perdure.shared.protocol.limits import check_name, check_tags, check_workflow_id
from perdure.shared.protocol.requests import Reply, Start
from perdure.shared.protocol.value_types import OPEN_STATUSES, IfExists, RunSpec, SignalData
from perdure.starter.handle import observed
from perdure.starter.rpc.outcomes import refusal_error
from perdure.starter.rpc.session import Session
from perdure.starter.visibility.workflow_types import BUILT_IN_PREFIX, WorkflowTypes

RESERVED_ID_PREFIX = "perdure:"


class StartOptions(TypedDict, total=False):
    id: str | None  # an idempotency key; by default, a new one
    if_exists: IfExists
    queue: str | None
    timeout: float | timedelta | None
    priority: int | None
    tags: Iterable[str]
    delay: float | timedelta | None
    signal: Any  # recorded with the start, or sent to the open run
    signal_args: Iterable[Any]


_OPTIONS = StartOptions.__optional_keys__
_IF_EXISTS = get_args(IfExists.__value__)


def checked_tags(tags: Iterable[str]) -> tuple[str, ...]:
    return check_tags((tags,) if isinstance(tags, str) else tuple(dict.fromkeys(tags)))


class Starts:
    def __init__(self, session: Session, types: WorkflowTypes) -> None:
        self._session = session
        self._types = types

    async def send(
        self, target: Any, args: tuple[Any, ...], options: StartOptions, *, wait: bool
    ) -> tuple[WorkflowDefinition, str, Reply]:
        """The definition, the workflow id, and a reply that is no refusal."""
        if options and (unknown := options.keys() - _OPTIONS):
            raise TypeError(
                f"unknown option {min(unknown)!r}: a workflow's arguments are positional, "
                f"and the options are {', '.join(sorted(_OPTIONS))}"
            )
        session = self._session
        definition, args = prepare_start(target, args)
        name, request_id = definition.name, session.rpc_client.generate_id()
        payload_processor = session.payload_processor.for_workflow(name)
        payload = payload_processor.check_size(
            definition.signature.encode_arguments(args), f"the input of {name}"
        )
        # The time comes first, so that runs that are open together are stored together.
        new_id = f"{name}-{session.rpc_client.runtime.now_ms():011x}{request_id[:16]}"
        request = Start(request_id, new_id, definition.spec, payload, wait=wait)
        if options:
            self._apply(options, request)

        by_name = options if definition.function is None else None
        may_be_archived = (
            session.run_repository.archive is not None and options.get("id") is not None
        )
        with observed("run" if wait else "start", name, request.workflow_id) as trace:
            if trace is not None:
                request.workflow = replace(request.workflow, trace=trace)
            check = None
            if may_be_archived or not self._settle_from_memory(request, by_name):
                check = partial(self._check, request, by_name, may_be_archived)
            reply = await session.send_request(request, payload_processor, check)
        if reply.error_code is not None:
            raise refusal_error(request.workflow_id, reply)
        return definition, request.workflow_id, reply

    def _apply(self, options: StartOptions, request: Start) -> None:
        if (workflow_id := options.get("id")) is not None:
            request.workflow_id = check_workflow_id(workflow_id)
            built_in = request.workflow.name.startswith(BUILT_IN_PREFIX)
            if workflow_id.startswith(RESERVED_ID_PREFIX) and not built_in:
                raise ValueError(f"ids that start with {RESERVED_ID_PREFIX!r} are reserved")
        request.if_exists = options.get("if_exists", "fail")
        if request.if_exists not in _IF_EXISTS:
            raise ValueError(f"if_exists must be one of {_IF_EXISTS}, not {request.if_exists!r}")
        options["tags"] = checked_tags(options.get("tags") or ())  # it may be read only once
        request.workflow = _with_options(request.workflow, options)
        signal_args = options.get("signal_args", ())
        if isinstance(signal_args, str | bytes | dict):
            raise TypeError("signal_args must be a tuple or a list of the signal's arguments")
        if (signal := options.get("signal")) is not None:
            handler = resolve_handler(signal, "signal")
            payload = self._session.encode_arguments(
                handler.name, handler.signature, tuple(signal_args)
            )
            request.signal = SignalData(handler.name, payload)
        elif signal_args:
            raise TypeError("signal_args needs signal")

    def _settle_from_memory(self, request: Start, by_name: StartOptions | None) -> bool:
        """Whether the start can go without reading the catalog."""
        if request.workflow.name not in self._types.known:
            return False
        if by_name is None:
            return True
        with suppress(PayloadError):  # a refusal is confirmed by a new read
            self._follow_catalog(request, by_name)
            return self._types.is_fresh
        return False

    def _follow_catalog(self, request: Start, options: StartOptions) -> None:
        """For a start by name, what a decider announced stands in for the definition."""
        spec = self._types.resolve_spec(request.workflow.name, request.input or "[]")
        request.workflow = replace(_with_options(spec, options), trace=request.workflow.trace)

    async def _check(
        self, request: Start, by_name: StartOptions | None, may_be_archived: bool
    ) -> Reply | None:
        if by_name is not None:
            await self._types.refresh()
        await self._types.wait_for_type(request.workflow.name)
        if by_name is not None:
            self._follow_catalog(request, by_name)
        if not may_be_archived or request.if_exists == "rerun":
            return None
        # The coordinator knows only the store, which a closed run may have left or be leaving.
        run = await self._session.run_repository.find(request.workflow_id)
        if run is None or run.status in OPEN_STATUSES:
            return None
        same_type = run.workflow.name == request.workflow.name
        if request.if_exists == "attach" and request.signal is None and same_type:
            return Reply(request.request_id, run.run_id)
        raise AlreadyStarted(f"workflow {run.workflow_id!r} has already run and is {run.status}")


def _with_options(spec: RunSpec, options: StartOptions) -> RunSpec:
    changes: dict[str, Any] = {}
    if (queue := options.get("queue")) is not None:
        changes["queue"] = check_name("a queue", queue)
    if (timeout := options.get("timeout")) is not None:
        changes["timeout_ms"] = to_ms("timeout", timeout, allow_zero=False)
    if (priority := options.get("priority")) is not None:
        changes["priority"] = check_priority(priority)
    if (delay := options.get("delay")) is not None:
        changes["delay_ms"] = to_ms("delay", delay)
    if tags := options.get("tags"):
        changes["tags"] = tags
    return replace(spec, **changes) if changes else spec
