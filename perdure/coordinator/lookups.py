"""Reads what requests need about past runs, which are never cached."""

from perdure.coordinator.rules.queries import build_query_task
from perdure.shared.protocol.messages import QueryTask
from perdure.shared.protocol.outcomes import get_outcome
from perdure.shared.protocol.requests import AwaitResult, ErrorCode, Query, Reply
from perdure.shared.protocol.value_types import OPEN_STATUSES, FailureInfo, Status
from perdure.shared.storage.store_reader import StoreReader


async def resolve_await(reader: StoreReader, request: AwaitResult) -> AwaitResult | Reply:
    """Follows the requested run's continuations to an outcome, or to the open run to wait for."""
    workflow_id = request.workflow_id
    run, latest = await reader.get_runs([(workflow_id, request.run_id), (workflow_id, None)])
    # Retention may have deleted the first runs of a workflow that keeps continuing as new.
    same_chain = run and latest and run.start_request_id == latest.start_request_id
    if same_chain or (run is None and latest and latest.continued_from):
        run = latest
    while run is not None and run.status is Status.CONTINUED:
        run = await reader.get_run(workflow_id, run.continued_as)
    if run is not None and run.status in OPEN_STATUSES:
        return AwaitResult(request.request_id, workflow_id, run.run_id)
    if run is not None:
        last_id = run.last_event_id
        for event in await reader.get_events(workflow_id, run.run_id, last_id, last_id):
            return Reply(request.request_id, run.run_id, get_outcome(event))
    failure = FailureInfo("not_found", f"there is no workflow with the id {workflow_id!r}")
    return Reply(request.request_id, error_code=ErrorCode.NOT_FOUND, failure=failure)


async def resolve_query(reader: StoreReader, sender: str, query: Query) -> QueryTask | Reply:
    if run := await reader.get_run(query.workflow_id, query.run_id):
        return build_query_task(run, sender, query)
    failure = FailureInfo("not_found", f"workflow {query.workflow_id!r} has no run {query.run_id}")
    return Reply(query.request_id, error_code=ErrorCode.NOT_FOUND, failure=failure)
