"""The state that a client shares with its handles: the RPC client and access to stored runs."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from typing import Any
from weakref import WeakValueDictionary

from perdure.shared.hooks import actor_var
from perdure.shared.interception import BaseInterceptor, Call, Chain, RequestInfo
from perdure.shared.payloads.payload_processor import PayloadProcessor
from perdure.shared.payloads.signature import Signature
from perdure.shared.protocol.events import AnyEvent
from perdure.shared.protocol.outcomes import get_outcome
from perdure.shared.protocol.requests import AnyRequest, AttributedRequest, ChangeRequest, Reply
from perdure.shared.protocol.state import Run
from perdure.shared.protocol.value_types import Outcome, Payload
from perdure.starter.rpc.outcomes import build_rejection_error, report_partial_effect
from perdure.starter.rpc.rpc_client import RpcClient
from perdure.starter.rpc.signature_catalog import SignatureCatalog, Target
from perdure.starter.storage.run_repository import RunRepository

# Runs before a request is sent. It may raise, or return a reply so that nothing is sent.
type Precheck = Callable[[], Awaitable[Reply | None]]


class Session:
    def __init__(
        self,
        rpc_client: RpcClient,
        runs: RunRepository,
        payload_processor: PayloadProcessor,
        interceptors: Iterable[BaseInterceptor] = (),
    ) -> None:
        self.interceptors = Chain(interceptors, "intercept_request")
        self.rpc_client = rpc_client
        self.generate_id = rpc_client.generate_id
        self.run_repository = runs
        self.reader = runs.reader
        self.payload_processor = payload_processor
        self.signatures = SignatureCatalog(self.reader, rpc_client.timeout_s)
        self._send_locks = WeakValueDictionary[str, asyncio.Lock]()  # by workflow id

    def intercept_call[T](
        self, call: Call[RequestInfo], send: Callable[..., Awaitable[T]]
    ) -> Awaitable[T]:
        """Calls `send` with the arguments of `call`, as the interceptors leave them."""
        return self.interceptors.run(call, lambda final: send(*final.args, **final.kwargs))

    def encode_arguments(self, name: str, signature: Signature, args: tuple[Any, ...]) -> Payload:
        payload = signature.encode_arguments(args)
        return self.payload_processor.check_size(payload, f"the arguments of {name}")

    def has_pending_request(self, workflow_id: str) -> bool:
        return workflow_id in self._send_locks or self.rpc_client.has_pending_request(workflow_id)

    async def send_request(
        self,
        request: AnyRequest,
        payload_processor: PayloadProcessor | None = None,
        precheck: Precheck | None = None,
        targets: Iterable[Target] = (),
    ) -> Reply:
        """Encodes and sends the request. Returns the decoded reply, which may be a rejection.

        `targets` are the definitions that encoded its arguments.
        """
        if (actor := actor_var.get()) and isinstance(request, AttributedRequest):
            request.actor = actor
        new_targets = list(filter(self.signatures.needs_registration, targets))
        processor, workflow_id = payload_processor or self.payload_processor, request.workflow_id
        if (
            precheck
            or new_targets
            or not processor.is_passthrough
            or workflow_id in self._send_locks
        ):
            # These steps can suspend. The lock keeps a later request to this workflow behind.
            async with self._send_locks.setdefault(workflow_id, asyncio.Lock()):
                if precheck is not None and (reply := await precheck()) is not None:
                    return reply
                for target in new_targets:
                    await self.signatures.register_signature(target)
                if not processor.is_passthrough:
                    await self.signatures.check_signal(request)
                request = await processor.encode_payloads(request, workflow_id)
        reply = await self.rpc_client.send_request(request)
        if processor.is_passthrough:
            return reply
        has_effect = reply.error_code is None and isinstance(request, ChangeRequest)
        with report_partial_effect("the request took effect", lambda: has_effect):
            return await processor.decode_payloads(reply)

    async def send_or_raise(self, request: AnyRequest, *targets: Target) -> Reply:
        reply = await self.send_request(request, targets=targets)
        if reply.error_code is not None:
            raise build_rejection_error(request.workflow_id, reply)
        return reply

    async def iter_decoded_pages(
        self, run: Run, first_id: int = 1, last_id: int | None = None
    ) -> AsyncGenerator[list[AnyEvent]]:
        async for page in self.run_repository.iter_history_pages(run, first_id, last_id):
            yield await self.payload_processor.decode_payloads(page)

    async def read_outcome(self, closed_run: Run) -> Outcome:
        pages = self.iter_decoded_pages(closed_run, closed_run.last_event_id)
        [[closing_event]] = [page async for page in pages]
        return get_outcome(closing_event)
