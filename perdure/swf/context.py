"""What operations share: the registries, reading runs, and sending requests to coordinators."""

import asyncio
from weakref import WeakValueDictionary

from perdure.shared.protocol.requests import AnyRequest, ErrorCode, Reply
from perdure.shared.protocol.state import Run
from perdure.starter.rpc.session import Session
from perdure.swf.catalog import Catalog
from perdure.swf.conversions import to_engine_id
from perdure.swf.domains import DomainRegistry
from perdure.swf.faults import Fault, UnknownExecutionFault
from perdure.swf.type_registry import TypeRegistry

_NOT_FOUND_CODES = (ErrorCode.NOT_FOUND, ErrorCode.CLOSED, ErrorCode.STALE_TASK_TOKEN)
_FAULT_CODES = {
    ErrorCode.INVALID: "ValidationException",
    ErrorCode.OVER_LIMIT: "LimitExceededFault",
    ErrorCode.STORE_FULL: "LimitExceededFault",
}


class Context:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.reader = session.run_repository.reader
        catalog, runtime = Catalog(self.reader.store), session.rpc_client.runtime
        self.domains = DomainRegistry(catalog, runtime)
        self.workflow_types = TypeRegistry("Workflow", catalog, self.domains, runtime)
        self.activity_types = TypeRegistry("Activity", catalog, self.domains, runtime)
        self._request_locks = WeakValueDictionary[str, asyncio.Lock]()

    async def send_request(self, request: AnyRequest) -> Reply | None:
        """Returns None if the run or task is not open. Raises any other rejection as a fault."""
        # An SDK's retry can arrive with the same request id while the first attempt is in flight.
        async with self._request_locks.setdefault(request.request_id, asyncio.Lock()):
            reply = await self.session.send_request(request)
        if reply.error_code is None:
            return reply
        if reply.error_code in _NOT_FOUND_CODES:
            return None
        if reply.error_code is ErrorCode.ALREADY_STARTED:
            raise Fault("WorkflowExecutionAlreadyStartedFault", "Already Started")
        message = reply.failure.message if reply.failure else reply.error_code
        raise Fault(_FAULT_CODES.get(reply.error_code, "OperationNotPermittedFault"), message)

    async def get_run(self, domain: str, execution: dict[str, str]) -> Run:
        await self.domains.get(domain)
        workflow_id, run_id = execution["workflowId"], execution["runId"]
        run = await self.reader.get_run(to_engine_id(domain, workflow_id), run_id)
        if run is None or run.workflow.domain != domain:
            raise UnknownExecutionFault(workflow_id, run_id)
        return run
