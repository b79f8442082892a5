"""Records, in a step's `control` field, what identifies the step besides its content.

The field is a JSON string of a label and of checksums (`step_variables`), separated by spaces.

Timers and equal calls get a label if a batch has several. It is a checksum of the strings that the
step's task and its ancestors were called with, such as a member of a set. A timer's also covers
the task's function and calls. Replay prefers equal labels, but never requires them.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Any

from perdure.decider.event_loop.futures import Task
from perdure.decider.replay.pending_decisions import PendingDecision, get_spec
from perdure.decider.replay.step_variables import (
    MAX_CHECKSUMS,
    MAX_STRING_LENGTH,
    compute_checksum,
    compute_checksums,
    iter_task_ancestry,
    list_user_frames,
)


def annotate_new_steps(steps: Sequence[PendingDecision]) -> None:
    candidates = [step for step in steps if step.task is not None]
    if len({getattr(step.decision, "input", None) for step in candidates}) < len(candidates):
        contents = [_get_content(step.decision) for step in candidates]
        counts = Counter(contents)
        pairs = zip(candidates, contents, strict=True)
        add_labels([step for step, content in pairs if counts[content] > 1], candidates)
    add_variables(candidates)


def add_labels(steps: Sequence[PendingDecision], all_steps: Sequence[PendingDecision]) -> None:
    calls_by_task = defaultdict(list)
    for step in all_steps:
        if content := _get_content(step.decision):
            calls_by_task[step.task].append(content)
    for step in steps:
        decision: Any = step.decision
        tasks = [task for task in iter_task_ancestry(step.task) if not task.is_root]
        parts: list[object] = [text for task in tasks for text in _list_string_arguments(task)]
        if get_spec(decision) is None:
            parts += [_get_function_name(task) for task in tasks[:1]], calls_by_task[step.task][:1]
        decision.control = f'"{compute_checksum(ascii(parts))}"' if parts else None


def add_variables(steps: Sequence[PendingDecision]) -> None:
    """Omits an ancestor's variable that holds an item of the fan-out, as its loop variable does."""
    if not (steps := [step for step in steps if step.records_variables]):
        return
    get_checksums = cache(compute_checksums)
    ancestries = [
        [get_checksums(task, depth) for depth, task in enumerate(iter_task_ancestry(step.task))]
        for step in steps
    ]
    own_values = {value for ancestry in ancestries if ancestry for value in ancestry[0].values()}
    for step, ancestry in zip(steps, ancestries, strict=True):
        items = [
            path + value
            for depth, checksums in enumerate(ancestry)
            for path, value in checksums.items()
            if depth == 0 or value not in own_values
        ]
        if items:
            decision: Any = step.decision
            decision.control = f'"{" ".join([get_label(decision), *items[:MAX_CHECKSUMS]])}"'


def get_label(step: Any) -> str:
    """`step` is a decision or its event, as in the functions below."""
    return control[1:-1].partition(" ")[0] if (control := getattr(step, "control", None)) else ""


def get_variables(step: Any) -> str:
    return control[1:-1].partition(" ")[2] if (control := getattr(step, "control", None)) else ""


def has_changed_variable(event: Any, decision: Any) -> bool:
    """Ignores the variables that only one of them has."""
    recorded = {item[:4]: item for item in get_variables(event).split()}
    return any(recorded.get(item[:4], item) != item for item in get_variables(decision).split())


def _list_string_arguments(task: Task) -> list[str]:
    """Reads the outermost frame of user code, so that it skips a wrapper such as `wait_for`."""
    for frame in list_user_frames(task)[:1]:
        code = frame.f_code
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        values = map(frame.f_locals.get, names)
        return [value[:MAX_STRING_LENGTH] for value in values if isinstance(value, str)]
    return []


def _get_function_name(task: Task) -> str:
    frames = list_user_frames(task)
    return frames[0].f_code.co_name if frames else getattr(task.get_coro(), "__name__", "")


def _get_content(decision: Any) -> tuple[str, str | None] | None:
    spec = get_spec(decision)
    return (spec.name, decision.input) if spec else None
