"""The arguments of a `continue_as_new` call that waits for handlers.

Python evaluates the arguments at the call, so they would miss what the handlers do afterwards. An
argument written as `self.name` is therefore read again, and every argument is encoded again. If an
attribute that another argument may be computed from has changed, the run becomes stuck.
"""

import ast
import asyncio
import dis
import linecache
from collections.abc import Sequence
from types import FrameType
from typing import Any

from perdure.decider.errors import DecisionTaskError
from perdure.decider.event_loop.futures import is_root_task
from perdure.decider.event_loop.loop import iter_workflow_frames
from perdure.decider.replay.handler_tasks import current_handler_id
from perdure.decider.replay.interception import list_own_frames
from perdure.decider.replay.read_only import compute_fingerprint, get_attributes
from perdure.decider.source_locations import list_user_locations


class DeferredArguments:
    def __init__(self, args: Sequence[Any], instance: object, caller: FrameType) -> None:
        self._args, self._instance = args, instance
        self._locations = list_user_locations(list_own_frames(iter_workflow_frames(caller)))[::-1]
        self._attribute_names: dict[int, str] = {}  # of the `self.name` arguments, by index
        self._source_names: set[str] | None = None  # of the other arguments; None if unknown
        expressions = _parse_arguments(caller)
        if expressions is not None and len(expressions) == len(args):
            self._analyze_arguments(expressions, caller)
        self._fingerprints = self._compute_fingerprints()

    def read_values(self) -> list[Any]:
        names = self._attribute_names
        return [
            getattr(self._instance, names[index]) if index in names else value
            for index, value in enumerate(self._args)
        ]

    def find_lost_change(self) -> DecisionTaskError | None:
        before, after = self._fingerprints, self._compute_fingerprints()
        for name in before | after:
            if before.get(name) != after.get(name):
                message = (
                    f"self.{name} changed while continue_as_new waited for handlers, so its "
                    "arguments may be stale; await workflow.handlers_finished() before the call"
                )
                return DecisionTaskError("UnfinishedHandler", message, self._locations)
        return None

    def _analyze_arguments(self, expressions: list[ast.expr], caller: FrameType) -> None:
        variables, instance = caller.f_locals, self._instance
        nodes: list[ast.AST] = []
        for index, expression in enumerate(expressions):
            match expression:
                case ast.Attribute(ast.Name(owner), name) if variables.get(
                    owner
                ) is instance and hasattr(instance, name):
                    self._attribute_names[index] = name
                case _:
                    nodes.append(expression)
        is_run = len(self._locations) == 1 and is_root_task(asyncio.current_task())
        is_run = is_run and current_handler_id.get() is None
        constants, source_names = _list_constant_parameters(caller) if is_run else (), set()
        for node in nodes:
            match node:
                case ast.Attribute(ast.Name(owner), name) if variables.get(owner) is instance:
                    if hasattr(getattr(type(instance), name, None), "__get__"):
                        return  # a method or a property can read any attribute
                    source_names.add(name)
                case ast.Name(name) if name in variables and name not in constants:
                    return
                case _:
                    nodes.extend(ast.iter_child_nodes(node))
        self._source_names = source_names

    def _compute_fingerprints(self) -> dict[str, bytes | None]:
        """Omits locks, and the attributes whose changes reach the next run."""
        return {
            name: compute_fingerprint(value)
            for name, value in get_attributes(self._instance).items()
            if (self._source_names is None or name in self._source_names)
            and name not in self._attribute_names.values()
            and type(value).__module__ != asyncio.locks.__name__
            and (_is_scalar(value) or not any(value is argument for argument in self._args))
        }


def _parse_arguments(caller: FrameType) -> list[ast.expr] | None:
    """Returns the positional arguments of the call that `caller` is making, if it has source."""
    instructions = dis.get_instructions(caller.f_code)
    positions = next(i.positions for i in instructions if i.offset >= caller.f_lasti)
    try:
        nodes = ast.walk(ast.parse("".join(linecache.getlines(caller.f_code.co_filename))))
    except SyntaxError:
        return None
    for node in nodes:
        if (
            isinstance(node, ast.Call)
            and positions is not None
            and (node.end_lineno, node.end_col_offset)
            == (positions.end_lineno, positions.end_col_offset)
            and ast.unparse(node.func).endswith("continue_as_new")
        ):
            return None if any(type(arg) is ast.Starred for arg in node.args) else node.args
    return None


def _list_constant_parameters(frame: FrameType) -> set[str]:
    code = frame.f_code
    names = set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
    for instruction in dis.get_instructions(code):
        if "STORE_FAST" in instruction.opname or instruction.opname == "STORE_DEREF":
            targets = instruction.argval
            names.difference_update(targets if isinstance(targets, tuple) else [targets])
    return {name for name in names if _is_scalar(frame.f_locals.get(name))}


def _is_scalar(value: object) -> bool:
    return value is None or isinstance(value, int | float | str | bytes)
