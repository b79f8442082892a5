"""Inputs that a coordinator enqueues for itself."""

from msgspec import Struct

from perdure.shared.protocol.events import AnyEvent
from perdure.shared.protocol.messages import AnyMessage
from perdure.shared.protocol.requests import Fork
from perdure.shared.protocol.state import Run
from perdure.shared.protocol.value_types import TaskToken


class LoadWorkflow(Struct, gc=False):
    """Loads a workflow into the cache, so that its queued tasks and deadlines take effect."""

    workflow_id: str
    retry_stuck: bool = False
    check_dependencies: bool = False


class ExpireRecord(Struct, gc=False):
    """An entry of the expiry index is older than a request's lifetime."""

    tick: int
    record_id: str
    workflow_id: str
    is_in_outbox: bool = False  # the workflow that sent the request has not committed its reply


class TaskLost(Struct, gc=False):
    """No report will arrive for this task token."""

    task_token: TaskToken
    member_crashed: bool = False  # if False, the member never received the task or dropped it
    is_prime_suspect: bool = False  # of this coordinator's tasks, the likeliest cause of the crash
    was_only_task: bool = False  # the member had no other task
    isolated_nonce: int = 0  # of the task whose isolated start the member had just announced


class PrefetchedFork(Fork, kw_only=True):
    """A `Fork` with its source run and that run's whole history, if the store had them."""

    source_run: Run | None
    history: list[AnyEvent]


type IndexInput = LoadWorkflow | ExpireRecord  # the result of scanning an index
type Input = AnyMessage | IndexInput | TaskLost
