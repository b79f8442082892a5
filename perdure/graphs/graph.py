"""The public `Graph` class, which builds, loads and validates a task graph."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self, Unpack

from perdure.shared.definitions import ActivityDefinition, CallOptions, WorkflowFunction
from perdure.shared.definitions.activities import apply_options
from perdure.shared.definitions.options import check_version
from perdure.shared.errors import GraphError, PayloadError
from perdure.shared.graphs import nirmata
from perdure.shared.graphs.options import encode_json_options
from perdure.shared.graphs.tasks import Task, TaskType, find_cycle, format_cycle
from perdure.shared.payloads.codec import encode
from perdure.shared.payloads.graph_values import GraphTask
from perdure.shared.payloads.payload_processor import GRAPH_WORKFLOW_NAME
from perdure.shared.protocol.limits import MAX_MESSAGE_BYTES, check_name
from perdure.shared.protocol.value_types import ActivitySpec
from perdure.shared.runtime import find_running_loop


class Graph:
    """Tasks that each run once, after all their parents. A graph is started like a workflow."""

    def __init__(self) -> None:
        self.tasks: dict[str, Task] = {}
        self._types: dict[object, TaskType] = {}

    def add(
        self,
        id: str,
        activity: ActivityDefinition[[GraphTask], Any] | str | None = None,
        *,
        after: str | Iterable[str] = (),
        metadata: Mapping[str, Any] | None = None,
        version: str = "",
        **options: Unpack[CallOptions],
    ) -> str:
        """Adds a task and returns its id. A task without `activity` is a container (a barrier).

        `version` applies when `activity` is a name.
        """
        if check_name("task id", id) in self.tasks:
            raise GraphError(f"duplicate task id {id!r}")
        if activity is None and (options or version):
            raise GraphError(f"task {id!r} has options or a version, which require an activity")
        task_type = None if activity is None else self._get_task_type(activity, version, options)
        parents = [after] if isinstance(after, str) else list(dict.fromkeys(after))
        task = Task(id, task_type, dict(metadata or {}), parents)
        _check_metadata(task)
        self.tasks[id] = task
        _extend_watchdog_deadline(1)
        return id

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Reads and validates a file in Nirmata's format."""
        try:
            with Path(path).open("rb") as file:
                data = file.read(MAX_MESSAGE_BYTES + 1)
        except OSError as error:
            raise GraphError(f"cannot read {path}: {error.strerror}") from None
        return cls.parse(data, os.fspath(path))

    @classmethod
    def parse(cls, data: bytes, source: str = "<graph>") -> Self:
        """Like `load`, for a file's contents. `source` is the file name in error messages."""
        if len(data) > MAX_MESSAGE_BYTES:
            raise GraphError(f"{source} is larger than {MAX_MESSAGE_BYTES:,} bytes")
        try:
            text = data.decode(json.detect_encoding(data))
            return cls.from_json(json.loads(text, object_pairs_hook=_reject_duplicates))
        except nirmata.FormatError as error:
            line = nirmata.find_line_number(text, error.path)
            raise GraphError(f"{source}:{line}: {error}") from None
        except json.JSONDecodeError as error:
            excerpt = error.doc[error.pos : error.pos + 20]
            actual = repr(excerpt) if excerpt else "the end of the file"
            problem = f"not valid JSON at column {error.colno}: {error.msg}; found {actual}"
            raise GraphError(f"{source}:{error.lineno}: {problem}") from None
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise GraphError(f"{source}:{line}: not UTF-8 text; save it as UTF-8") from None
        except RecursionError:
            raise GraphError(f"{source} is nested too deeply") from None
        except ValueError as error:
            raise GraphError(f"{source}: {error}") from None

    @classmethod
    def from_json(cls, data: Any) -> Self:
        """Like `load`, for parsed JSON."""
        graph = cls()
        graph.tasks = nirmata.decode_graph(data)
        nirmata.check_spelling(data)
        _extend_watchdog_deadline(len(graph))
        for index, task in enumerate(graph.tasks.values()):
            try:
                _check_metadata(task)
            except PayloadError as error:
                raise nirmata.FormatError(("tasks", index), f"is invalid: {error}") from None
        return graph

    def to_json(self) -> dict[str, Any]:
        """Calls `check`, and returns the graph in Nirmata's format."""
        self.check()
        return nirmata.encode_graph(self.tasks)

    def check(self) -> None:
        """Raises `GraphError` for an unknown parent id or a cycle. A start also calls this."""
        for task in self.tasks.values():
            for parent in task.parents:
                if parent not in self.tasks:
                    raise GraphError(f"task {task.id!r} comes after the unknown task {parent!r}")
        if cycle := find_cycle(self.tasks):
            raise GraphError(f"the graph has {format_cycle(cycle)}")

    def __len__(self) -> int:
        return len(self.tasks)

    def __repr__(self) -> str:
        return f"<Graph of {len(self):,} tasks>"

    def __perdure_start__(self) -> tuple[WorkflowFunction[Any, dict[str, Any]] | str, Any]:
        return GRAPH_WORKFLOW_NAME, self.to_json()

    def _get_task_type(self, activity: object, version: str, options: CallOptions) -> TaskType:
        if isinstance(activity, str):
            name = check_name("activity name", activity)
            spec = defined_spec = ActivitySpec(name, check_version(version))
        elif not isinstance(activity, ActivityDefinition):
            raise TypeError(f"activity must be an activity or its name, got {activity!r}")
        elif version not in ("", activity.version):
            raise GraphError(f"activity {activity.name} does not have the version {version!r}")
        else:
            spec, defined_spec = activity.spec, activity.original.spec
        spec = apply_options(spec, options) if options else spec
        key = (spec, defined_spec, *options)
        if key not in self._types:
            # A decider applies `changes` to its own definition, or else to the defaults.
            baselines = (defined_spec, ActivitySpec(spec.name))
            changes = encode_json_options(spec, options, baselines=baselines)
            self._types[key] = TaskType(spec.name, spec.version, spec.idempotent, options=changes)
        return self._types[key]


def _extend_watchdog_deadline(task_count: int) -> None:
    """Keeps the decider's watchdog from treating a large graph's construction as a busy loop."""
    loop = find_running_loop()
    if loop is not None and hasattr(loop, "work"):
        loop.work += task_count


def _check_metadata(task: Task) -> None:
    if task.metadata:
        encode(task.metadata, Any, f"the metadata of task {task.id!r}")


def _reject_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """`json.loads` keeps the last duplicate key, which could silently drop a task's children."""
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if fields.setdefault(key, value) is not value and fields[key] != value:
            location = f" in task {fields['taskId']!r}" if "taskId" in fields else ""
            raise ValueError(f"the field {key!r} is given twice{location}")
    return fields
