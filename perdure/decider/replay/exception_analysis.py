"""Fails a decision task as soon as workflow code raises a bug that nothing will catch.

A bug is an exception of a type that does not close a run. If cleanup code recorded decisions for
it, the fixed code would not match the history. Python cannot tell whether an exception will be
caught, so this module reads the enclosing `try` and `with` statements. If in doubt, it assumes so.
"""

import ast
import asyncio
import builtins
import linecache
import sys
from collections.abc import Iterator
from functools import lru_cache
from types import FrameType
from typing import TypeGuard

from perdure.decider.errors import WorkflowAbort
from perdure.decider.event_loop import anyio_compat, asyncio_compat
from perdure.decider.event_loop.futures import Task, is_root_task
from perdure.decider.event_loop.loop import WorkflowLoop, iter_workflow_frames
from perdure.decider.replay.interception import list_own_frames
from perdure.decider.source_locations import is_user_code, iter_await_chain
from perdure.shared.payloads.failures import is_run_failure

type Block = ast.Try | ast.TryStar | ast.With | ast.AsyncWith

# Context managers that never suppress a bug.
NON_SUPPRESSING: list[object] = [asyncio.timeout, asyncio.timeout_at, asyncio.TaskGroup]
UNAWAITED_NOTE = "Nothing was awaiting this task. To catch the error later, raise a Failure."


def abort_cleanup_if_unhandled(loop: WorkflowLoop, error: BaseException) -> None:
    """Called before each decision that is made while `error` is being handled."""
    if not (_is_bug(error) and is_root_task(asyncio.current_task())):
        return
    frames = list(iter_workflow_frames(sys._getframe()))
    handling_frame = error.__traceback__ and error.__traceback__.tb_frame
    if handling_frame is None or handling_frame not in frames:
        return
    clauses = [clause for _, clause in _iter_enclosing_blocks(handling_frame)]
    in_finally = "finalbody" in clauses and "handlers" not in clauses
    if in_finally and _will_escape(error, frames[frames.index(handling_frame) :]):
        loop.handle_uncaught(error)
        raise WorkflowAbort("an unhandled exception has made the run stuck")


def check_background_tasks(loop: WorkflowLoop, main_task: Task | None) -> None:
    """Looks for bugs in failed tasks, and in the body of a task group that `main_task` is leaving.

    A task's `Failure` is ignored, because the workflow may await that task later.
    """
    failed_tasks, loop.failed_tasks = loop.failed_tasks, []
    for task in failed_tasks:
        is_unhandled = task.group or asyncio_compat.has_unretrieved_exception(task)
        if not is_unhandled or not (error := task.exception()) or is_run_failure(error):
            continue
        if task.group is None:
            error.add_note(UNAWAITED_NOTE)
            loop.handle_uncaught(error, task.location)
            continue
        # A group raises the error in its parent task, but only after its other tasks have ended.
        library = asyncio_compat if isinstance(task.group, asyncio.TaskGroup) else anyio_compat
        parent = library.get_group_parent_task(task.group)
        if is_root_task(parent) and _will_escape(error, _list_waiting_frames(parent)):
            loop.handle_uncaught(error, task.location)
    if loop.uses_task_groups and main_task is not None:
        frames = list(iter_await_chain(main_task.get_coro()))
        body_error = asyncio_compat.find_group_body_error(frames)
        if _is_bug(body_error) and _will_escape(body_error, frames[::-1]):
            loop.handle_uncaught(body_error)
    if loop.error is not None:
        raise loop.error
    if loop.ready:  # one of those tasks has continued as new, so the others must clean up
        loop.run_until_idle()
        check_background_tasks(loop, main_task)


def _list_waiting_frames(task: Task) -> list[FrameType]:
    return list(iter_await_chain(task.get_coro()))[::-1]


def _is_bug(error: object) -> TypeGuard[Exception]:
    return isinstance(error, Exception) and not is_run_failure(error)


def _will_escape(error: BaseException, frames: list[FrameType]) -> bool:
    """`frames` are innermost first."""
    own_frame_count = len(list_own_frames(frames))
    for index, frame in enumerate(frames):
        is_anyio = anyio_compat.is_anyio_module(frame.f_globals.get("__name__"))
        if is_anyio or not is_user_code(frame.f_code.co_filename):
            continue
        # An interceptor wraps every run, so one that only observes must not count as a doubt.
        is_interceptor = index >= own_frame_count
        if _parse_blocks(frame.f_code.co_filename) is None:
            return False
        for block, clause in _iter_enclosing_blocks(frame):
            if isinstance(block, ast.With | ast.AsyncWith):
                factories = [getattr(item.context_expr, "func", None) for item in block.items]
                if not is_interceptor and any(_may_suppress(name, frame) for name in factories):
                    return False
            elif clause == "body" and any(
                _may_catch(handler, frame, error) and not (is_interceptor and _reraises(handler))
                for handler in block.handlers
            ):
                return False
    return True


def _may_suppress(factory_name: ast.expr | None, frame: FrameType) -> bool:
    factory = _resolve_name(factory_name, frame)
    is_anyio = anyio_compat.is_anyio_module(getattr(factory, "__module__", None))
    return not is_anyio and factory not in NON_SUPPRESSING


def _reraises(handler: ast.ExceptHandler) -> bool:
    exits = [node for node in ast.walk(handler) if isinstance(node, ast.Raise | ast.Return)]
    return exits == handler.body[-1:] and isinstance(exits[0], ast.Raise) and not exits[0].exc


def _may_catch(handler: ast.ExceptHandler, frame: FrameType, error: BaseException) -> bool:
    names = handler.type.elts if isinstance(handler.type, ast.Tuple) else [handler.type]
    group = BaseExceptionGroup("", [error])  # a task group may still wrap the error
    return any(
        not isinstance(cls, type) or isinstance(error, cls) or isinstance(group, cls)
        for cls in (_resolve_name(name, frame) for name in names)
    )


def _resolve_name(expression: ast.expr | None, frame: FrameType) -> object:
    """Returns the value of a dotted name in `frame`, or None for any other expression."""
    if isinstance(expression, ast.Attribute):
        return getattr(_resolve_name(expression.value, frame), expression.attr, None)
    if not isinstance(expression, ast.Name):
        return None
    scopes = (frame.f_locals, frame.f_globals, vars(builtins))
    return next((scope[expression.id] for scope in scopes if expression.id in scope), None)


def _iter_enclosing_blocks(frame: FrameType) -> Iterator[tuple[Block, str]]:
    """Yields each `try` and `with` around the frame's line, with the clause that contains it."""
    for block in _parse_blocks(frame.f_code.co_filename) or ():
        if block.lineno >= frame.f_code.co_firstlineno:
            for clause in ("body", "handlers", "finalbody"):
                if nodes := getattr(block, clause, None):
                    first_line = block.lineno if clause == "body" else nodes[0].lineno
                    if first_line <= frame.f_lineno <= nodes[-1].end_lineno:
                        yield block, clause


@lru_cache(maxsize=64)
def _parse_blocks(filename: str) -> list[Block] | None:
    """Returns None if the source is unavailable."""
    source = "".join(linecache.getlines(filename))
    try:
        nodes = ast.walk(ast.parse(source))
    except SyntaxError:
        return None
    return [node for node in nodes if isinstance(node, Block.__value__)] if source else None
