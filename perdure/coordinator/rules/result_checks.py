"""Lets a client validate a result before it completes an activity by task token."""

from msgspec.structs import replace

from perdure.coordinator.rules import attempts
from perdure.coordinator.state.mutable_state import MutableState
from perdure.shared.protocol.builds import SignatureKey
from perdure.shared.protocol.requests import CheckResult, Reply
from perdure.shared.protocol.state import ActivityState, OpenActivity


def handle_check(state: MutableState, sender: str, request: CheckResult) -> Reply | None:
    if isinstance(task := attempts.find_task_or_reject(state, request), Reply):
        return task
    builds = state.context.list_member_builds(state.get_route(task))
    numbers = state.context.builds.numbers
    # A worker of release 0.1.0 has no build, and cannot check a result.
    addresses = [address for address, build in builds.items() if build]
    address = max(
        addresses, key=lambda a: (a == task.member, numbers.get(builds[a], -1)), default=""
    )
    if request.payload is None:
        schema = _find_schema(state, task, builds.get(address, ""))
        return Reply(request.request_id, state.run.run_id, result_schema=schema)
    if address:  # Otherwise the client resends the request until a worker starts.
        state.send(
            address, replace(request, activity=task.scheduled_event.activity, reply_to=sender)
        )
    return None


def _find_schema(state: MutableState, task: OpenActivity, build: str) -> str | None:
    """Returns None if only the attempt's worker knows it, and has not deferred the attempt yet."""
    if task.state is ActivityState.DEFERRED or state.run.workflow.domain is not None:
        return task.result_schema or "{}"
    spec, manifest = task.scheduled_event.activity, state.context.builds.manifests.get(build)
    signature = manifest and manifest.signatures.get(
        SignatureKey("activity", spec.name, spec.version)
    )
    return signature.result_schema or "{}" if signature else None
