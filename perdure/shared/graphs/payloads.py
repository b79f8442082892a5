"""Encodes the inputs and results of graph tasks.

Results pass between tasks in encoded form, so a decider does not need the application's classes.
"""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Raw

from perdure.shared.errors import GraphError
from perdure.shared.graphs import nirmata
from perdure.shared.graphs.tasks import Task
from perdure.shared.payloads.codec import encode, read_json, to_plain, unset
from perdure.shared.payloads.codec.value_inspection import TYPE_TAG_KEY
from perdure.shared.payloads.graph_values import GraphTask, TaskResult
from perdure.shared.payloads.qualified_names import get_stored_module_name
from perdure.shared.protocol.limits import MAX_MESSAGE_BYTES

MAX_RESULTS_LENGTH = MAX_MESSAGE_BYTES // 8  # in a run's result; the history has them all

SUCCESS = TaskResult()
OMITTED = encode(TaskResult(message="too large for the run's result; read it with handle.graph()"))

_TASK_TAG = {
    TYPE_TAG_KEY: "object",
    "class": f"{get_stored_module_name(GraphTask.__module__)}:{GraphTask.__name__}",
}
_TASK_RESULT_PREFIX = OMITTED[: OMITTED.index('"value"')]


def decode_run_input(payload: str | None) -> dict[str, Task]:
    """Parses a run's input. Task metadata stays encoded, with its type tags."""
    match read_json(payload or "[]", "the graph"):
        case [graph]:
            return nirmata.decode_graph(graph)
    raise GraphError("a graph's run takes one argument: the graph")


def encode_task_input(task: Task, results: Mapping[str, str]) -> str:
    parents = {parent: results[parent] for parent in task.parents if parent in results}
    fields = {"id": task.id, "metadata": task.metadata, "parents": _embed_results(parents)}
    return msgspec.json.encode([{**_TASK_TAG, "value": fields}]).decode()


def decode_task_result(result: str) -> TaskResult:
    """Decodes a `TaskResult`, except for its `data`. Any other value counts as a success."""
    if not unset.split_envelope(result)[0].startswith(_TASK_RESULT_PREFIX):
        return SUCCESS
    fields = to_plain(result)
    return TaskResult(fields["status"], str(fields["message"]), None, fields["sub_run"])


def encode_run_result(results: Mapping[str, str]) -> str:
    """Encodes the run's result. Over the size limit, the largest task results are omitted."""
    included = dict(results)
    excess = sum(map(len, included.values())) - MAX_RESULTS_LENGTH
    if excess > 0:
        for task_id in sorted(included, key=lambda task_id: -len(included[task_id])):
            if excess <= 0 or len(included[task_id]) <= len(OMITTED):
                break
            excess -= len(included[task_id]) - len(OMITTED)
            included[task_id] = OMITTED
    return msgspec.json.encode(_embed_results(included)).decode()


def _embed_results(results: Mapping[str, str]) -> dict[str, Any]:
    values = {task_id: Raw(result) for task_id, result in results.items()}
    return {TYPE_TAG_KEY: "dict", "pairs": [*values.items()]} if TYPE_TAG_KEY in values else values
