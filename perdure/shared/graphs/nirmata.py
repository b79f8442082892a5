"""Nirmata Workflow's JSON format, which is also the format of a graph workflow's input.

Perdure adds two extensions: `rootTaskId` may be a list, and a `taskType` may have `options`.
"""

import json
import re
from collections.abc import Mapping
from difflib import get_close_matches
from functools import lru_cache
from typing import Any, NoReturn

from perdure.shared.errors import GraphError
from perdure.shared.graphs import tasks as model
from perdure.shared.graphs.options import apply_json_options
from perdure.shared.graphs.tasks import DELAY, PRIORITY, STANDARD, Task, TaskType
from perdure.shared.payloads.codec.errors import format_value
from perdure.shared.protocol.limits import MAX_DURATION_MS, PRIORITY_RANGE, check_name
from perdure.shared.protocol.value_types import ActivitySpec

type ValuePath = tuple[str | int, ...]

SUBMIT_VALUE_KEY = "__submit_value"
MODES = {"0": STANDARD, "1": DELAY, "2": PRIORITY}
MODES |= {"standard": STANDARD, "delay": DELAY, "priority": PRIORITY}
GRAPH_FIELDS = ("rootTaskId", "tasks")
TASK_FIELDS = ("taskId", "childrenTaskIds", "taskType", "metaData")
TYPE_FIELDS = ("type", "version", "isIdempotent", "mode", "options")


class FormatError(GraphError):
    def __init__(self, path: ValuePath, problem: str) -> None:
        location = "".join(f"[{part}]" if type(part) is int else f".{part}" for part in path)
        super().__init__(f"{location.removeprefix('.') or 'the graph'} {problem}")
        self.path = path


def encode_graph(tasks: Mapping[str, Task]) -> dict[str, Any]:
    children = model.build_child_map(tasks)
    entries = []
    for task in tasks.values():
        entry: dict[str, Any] = {"taskId": task.id, "childrenTaskIds": children[task.id]}
        if task_type := task.type:
            fields = entry["taskType"] = dict[str, Any](
                type=task_type.name, version=task_type.version, isIdempotent=task_type.idempotent
            )
            if task_type.mode:
                fields["mode"] = task_type.mode
            if task_type.options:
                fields["options"] = task_type.options
        if task.metadata:
            entry["metaData"] = task.metadata
        entries.append(entry)
    roots = [task.id for task in tasks.values() if not task.parents]
    return {"rootTaskId": roots[0] if len(roots) == 1 else roots, "tasks": entries}


def decode_graph(data: Any) -> dict[str, Task]:
    """Returns the validated tasks by id, in the file's order. Raises `FormatError`."""
    graph = _read_fields(data, (), GRAPH_FIELDS, required_count=2)
    tasks: dict[str, Task] = {}
    children: list[list[Any]] = []
    types: dict[str, TaskType | None] = {}
    for index, entry in enumerate(_require_list(graph["tasks"], ("tasks",))):
        path = ("tasks", index)
        fields = _read_fields(entry, path, TASK_FIELDS, required_count=2)
        task = _parse_task(fields, path, types)
        if tasks.setdefault(task.id, task) is not task:
            first_index = list(tasks).index(task.id)
            problem = f"is {task.id!r}, a duplicate of the id of tasks[{first_index}]"
            raise FormatError((*path, "taskId"), problem)
        children.append(_require_list(fields["childrenTaskIds"], (*path, "childrenTaskIds")))

    for index, parent in enumerate(tasks):
        for position, child in enumerate(children[index]):
            parents = _get_task(tasks, child, ("tasks", index, "childrenTaskIds", position)).parents
            if not parents or parents[-1] != parent:  # a child listed twice is one edge
                parents.append(parent)
    roots = graph["rootTaskId"] if type(graph["rootTaskId"]) is list else [graph["rootTaskId"]]
    _check_topology(tasks, {_get_task(tasks, root, ("rootTaskId",)).id for root in roots})
    return tasks


def _check_topology(tasks: dict[str, Task], roots: set[str]) -> None:
    if cycle := model.find_cycle(tasks):
        path = ("tasks", list(tasks).index(cycle[-2]), "childrenTaskIds")
        raise FormatError(path, f"closes {model.format_cycle(cycle)}")
    # In an acyclic graph, every task descends from a task without parents, so only those matter.
    for index, task in enumerate(tasks.values()):
        if not task.parents and task.id not in roots:
            problem = "is unreachable: it is not the root, and no task has it as a child"
            raise FormatError(("tasks", index), f"({task.id!r}) {problem}")


def _parse_task(fields: dict[str, Any], path: ValuePath, types: dict[str, TaskType | None]) -> Task:
    task_type = None
    if (type_data := fields.get("taskType")) is not None:
        key = repr(type_data)  # most tasks share a few types, so each type is parsed once
        if key not in types:
            types[key] = _parse_task_type(type_data, (*path, "taskType"))
        task_type = types[key]
    metadata = _parse_metadata(fields.get("metaData"), (*path, "metaData"))
    task = Task(_parse_name(fields["taskId"], (*path, "taskId")), task_type, metadata, [])
    if task_type is not None and task_type.mode != STANDARD:
        value, value_path = metadata.get(SUBMIT_VALUE_KEY, 0), (*path, "metaData", SUBMIT_VALUE_KEY)
        task.submit_value = _parse_submit_value(value, task_type.mode, value_path)
    return task


def _parse_task_type(data: Any, path: ValuePath) -> TaskType | None:
    fields = _read_fields(data, path, TYPE_FIELDS, required_count=3)
    if fields["type"] == fields["version"] == "":  # how Nirmata itself writes a container
        return None
    name = _parse_name(fields["type"], (*path, "type"))
    version = "" if fields["version"] == "" else _parse_name(fields["version"], (*path, "version"))
    idempotent = {"true": True, "false": False}.get(str(fields["isIdempotent"]).lower())
    if idempotent is None:
        _reject_value((*path, "isIdempotent"), "true or false", fields["isIdempotent"])
    mode = STANDARD if fields.get("mode") is None else MODES.get(str(fields["mode"]).lower())
    if mode is None:
        _reject_value((*path, "mode"), "0 (standard), 1 (delay) or 2 (priority)", fields["mode"])
    options = fields.get("options", {})
    if type(options) is not dict:
        _reject_value((*path, "options"), "an object", options)
    try:
        apply_json_options(ActivitySpec(name), options)
    except (TypeError, ValueError) as error:
        raise FormatError((*path, "options"), f"is invalid: {error}") from None
    return TaskType(name, version, idempotent, mode, options)


def _parse_metadata(data: Any, path: ValuePath) -> dict[str, Any]:
    if type(data) is dict or data is None:
        return data or {}
    if type(data) is not list or not all(type(part) is dict for part in data):
        _reject_value(path, "an object or a list of objects", data)
    merged: dict[str, Any] = {}
    for index, part in enumerate(data):
        for key, value in part.items():
            if merged.setdefault(key, value) != value:
                problem = f"gives {format_value(key)} a second, different value"
                raise FormatError((*path, index), problem)
    return merged


def _parse_submit_value(value: Any, mode: int, path: ValuePath) -> int:
    """Nirmata stores all metadata as strings, so a string of digits is accepted as a number."""
    digits = re.fullmatch(r"\s*([+-]?[0-9]{1,30})(\.0*)?\s*", str(value))
    number = int(digits[1]) if digits else None
    if mode == DELAY and (number is None or not 0 <= number <= MAX_DURATION_MS):
        _reject_value(path, "a time in milliseconds since 1970", value)
    if number is None or (mode == PRIORITY and -number not in PRIORITY_RANGE):
        bounds = f"{-PRIORITY_RANGE[-1]:,} to {-PRIORITY_RANGE[0]:,}"
        _reject_value(path, f"a whole number from {bounds}", value)
    return number


def _read_fields(
    data: Any, path: ValuePath, names: tuple[str, ...], required_count: int
) -> dict[str, Any]:
    """Matches `names` in any letter case, since an unmatched field would be silently ignored.

    The first `required_count` of `names` must be present.
    """
    if type(data) is not dict:
        _reject_value(path, "an object", data)
    fields: dict[str, Any] = data
    if not all(key in names for key in data):
        spellings = {_normalize_key(name): name for name in names}
        fields = {}
        for key, value in data.items():
            name = spellings.get(_normalize_key(key))
            if name is not None and fields.setdefault(name, value) is not value:
                raise FormatError((*path, name), "is given twice, in different spellings")
    for name in names[:required_count]:
        if name not in fields:
            raise FormatError((*path, name), "is missing")
    return fields


def check_spelling(data: Any, path: ValuePath = (), names: tuple[str, ...] = GRAPH_FIELDS) -> None:
    """Rejects an unknown field of a valid graph if it resembles an optional one that is absent.

    Ignoring `taskTyp` would turn the task into a container, which runs nothing.
    """
    keys = {key if key in names else _match_name(str(key), names): key for key in data}
    for name in names:
        if name not in keys and (key := keys.get(f"~{name}")):
            raise FormatError((*path, key), f"is unknown; expected {name}")
    for index, task in enumerate(data[keys["tasks"]] if names is GRAPH_FIELDS else ()):
        check_spelling(task, ("tasks", index), TASK_FIELDS)
    if names is TASK_FIELDS and "taskType" in keys and data[keys["taskType"]]:
        check_spelling(data[keys["taskType"]], (*path, "taskType"), TYPE_FIELDS)


@lru_cache(maxsize=1024)
def _match_name(key: str, names: tuple[str, ...]) -> str:
    """Returns the name that `key` spells, or with the prefix "~" the one that it resembles."""
    spellings, normalized = {_normalize_key(name): name for name in names}, _normalize_key(key)
    if normalized in spellings:
        return spellings[normalized]
    # "mode" is too short to compare, since it resembles words such as "model".
    matches = get_close_matches(normalized, spellings.keys() - {"mode"}, n=1, cutoff=0.8)
    return f"~{spellings[matches[0]]}" if matches else key


def _normalize_key(key: object) -> str:
    return str(key).strip().lower().replace("_", "")


def _require_list(data: Any, path: ValuePath) -> list[Any]:
    if type(data) is not list:
        _reject_value(path, "a list", data)
    return data


def _parse_name(data: Any, path: ValuePath) -> str:
    if type(data) not in (str, int):
        _reject_value(path, "a string", data)
    try:
        return check_name("the value", str(data))
    except ValueError as error:
        raise FormatError(path, f"is invalid: {error}") from None


def _get_task(tasks: dict[str, Task], data: Any, path: ValuePath) -> Task:
    task = tasks.get(data if type(data) is str else _parse_name(data, path))
    if task is None:
        raise FormatError(path, f"is the unknown task id {format_value(data)}")
    return task


def _reject_value(path: ValuePath, expected: str, data: Any) -> NoReturn:
    raise FormatError(path, f"should be {expected}; got {format_value(data)}")


def find_line_number(text: str, path: ValuePath) -> int:
    """Returns the line of `path` in the valid JSON `text`, or of its parent if it is missing."""
    decode_value = json.JSONDecoder().raw_decode
    separators = re.compile(r"[\s,:]*")

    def skip_separators(position: int) -> int:
        match = separators.match(text, position)
        return match.end() if match else position

    start = skip_separators(0)
    for part in path:
        if text[start] != ("[" if type(part) is int else "{"):
            break
        position, index = skip_separators(start + 1), 0
        while text[position] not in "]}":
            key: str | int = index
            if type(part) is str:
                key, end = decode_value(text, position)
                position = skip_separators(end)
            if _normalize_key(key) == _normalize_key(part):
                break
            position, index = skip_separators(decode_value(text, position)[1]), index + 1
        else:
            break
        start = position
    return text.count("\n", 0, start) + 1
