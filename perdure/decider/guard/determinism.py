"""Aborts workflow code that reads the clock or random numbers, does I/O or uses threads.

No module is re-imported or patched. `sys.monitoring` reports the calls made by every function
outside the standard library, which covers helpers and model defaults. It is disabled at a call site
that makes an allowed call outside a workflow, so activities in the same process run at full speed.
An audit hook detects files, sockets, threads and processes at any depth.
"""

import atexit
import datetime
import dis
import io
import os
import random
import secrets
import sys
import threading
import time
import uuid
import zoneinfo
from collections.abc import Callable
from functools import cache, partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodDescriptorType, MethodType
from typing import Any, get_args

from pydantic import BaseModel

from perdure.decider.event_loop.asyncio_compat import get_running_loop_or_none
from perdure.decider.event_loop.loop import WorkflowLoop, iter_workflow_frames
from perdure.decider.guard.monitoring import get_tool_id, is_exempt, set_local_events
from perdure.decider.source_locations import is_third_party, is_user_code
from perdure.shared.payloads.codec.unset import DecodedFieldSet

DISABLE, MISSING, EVENTS = sys.monitoring.DISABLE, sys.monitoring.MISSING, sys.monitoring.events

# The reason and the advice that an error message gives for each class of violation.
CLOCK = "reads the clock; use workflow.now()"
RANDOM = "gives a new value on every replay; use workflow.random()"
UUID = "gives a new value on every replay; use workflow.uuid()"
IO = "is I/O; do it in an activity"
THREAD = "uses a thread; use asyncio tasks, or do it in an activity"
PROCESS = "starts a process; do it in an activity"
ACTIVITY = "has no attempt to refer to; it belongs in an activity"
SLEEP = "blocks the decider; use await asyncio.sleep()"
FILE = "reads the file system; do it in an activity"

_CLOCKS = ("time", "monotonic", "perf_counter", "process_time", "thread_time", "clock_gettime")
_CLOCK_FUNCTIONS = frozenset(name + suffix for name in _CLOCKS for suffix in ("", "_ns"))
_OPTIONAL_TIME_FUNCTIONS = frozenset({"localtime", "gmtime", "ctime", "asctime"})
_ONE_ARGUMENT_CALL = bytes([dis.opmap["CALL"], 1])
_CONNECTION_MODULES = frozenset({"socket", "_socket", "ssl", "sqlite3"})
_IO_METHODS = frozenset(
    {"send", "sendall", "recv", "recv_into", "execute", "executemany", "executescript", "commit"}
)
_FILE_READ_METHODS = frozenset({"read", "readline", "readlines", "readinto"})
_FILE_STATUS_MODULES = frozenset({"posix", "genericpath", "pathlib"})
_FILE_STATUS_FUNCTIONS = frozenset(
    {"stat", "lstat", "access", "exists", "isfile", "isdir", "is_file", "is_dir"}
    | {"getsize", "getmtime", "getctime", "getatime"}
)
_DATACLASS_CONSTRUCTOR_NAME = "complete_dataclass.<locals>.__init__"  # in pydantic
# The calls made by these standard modules are monitored like those of user code.
_RANDOM_MODULE_FILES = frozenset(module.__file__ for module in (random, secrets))
_GLOBAL_RANDOM = random.random.__self__  # type: ignore[attr-defined]

_FORBIDDEN_FUNCTIONS = {
    function.__code__: (f"{function.__module__}.{function.__qualname__}()", advice)
    for advice, functions in [
        (UUID, (uuid.uuid1, uuid.uuid4, uuid.uuid6, uuid.uuid7)),
        (THREAD, (threading.Condition.wait, threading.Thread.start, threading.Thread.join)),
    ]
    for function in functions
}
_MODEL_CONSTRUCTORS = [
    getattr(BaseModel, name).__code__
    for name in ("__init__", "model_validate", "model_validate_json", "model_construct")
]
_FORBIDDEN_AUDIT_EVENTS = {
    event: advice
    for advice, events in [
        (IO, ("open", "os.listdir", "os.scandir", "os.mkdir", "os.remove", "os.rename")),
        (IO, ("os.rmdir", "os.truncate", "os.chmod", "os.link", "os.symlink", "builtins.input")),
        (IO, ("socket.__new__", "socket.connect", "socket.sendto", "socket.getaddrinfo")),
        (IO, ("socket.gethostbyname", "socket.gethostname", "http.client.send", "sqlite3.connect")),
        (THREAD, ("_thread.start_new_thread", "_thread.start_joinable_thread")),
        (PROCESS, ("subprocess.Popen", "os.system", "os.fork", "os.posix_spawn", "os.exec")),
        (SLEEP, ("time.sleep",)),
        (ACTIVITY, ("activity.info", "activity.heartbeat", "activity.write_stream")),
    ]
    for event in events
}

# The libraries that an integration has made deterministic. Monitoring all of their calls would
# dominate a step's cost, so only their functions that use one of these names are monitored.
integrated_directories: list[str] = []
_SUSPECT_NAMES = _CLOCK_FUNCTIONS | {"now", "utcnow", "today", "random", "secrets", "urandom"}


def install_guard() -> None:
    monitoring, tool_id = sys.monitoring, get_tool_id()
    monitoring.register_callback(tool_id, EVENTS.PY_START, _on_start)
    monitoring.register_callback(tool_id, EVENTS.CALL, _on_call)
    monitoring.register_callback(tool_id, EVENTS.PY_RETURN, _on_model_built)
    for code in _MODEL_CONSTRUCTORS:
        set_local_events(code, EVENTS.PY_RETURN, enabled=True)
    monitoring.set_events(tool_id, EVENTS.PY_START)
    sys.addaudithook(_on_audit)
    atexit.register(monitoring.clear_tool_id, tool_id)


def _report_violation(call: str, advice: str, min_rules_version: int = 1) -> None:
    loop = get_running_loop_or_none()
    if not (isinstance(loop, WorkflowLoop) and loop.guard_enabled):
        return
    if loop.rules_version >= min_rules_version and not is_exempt(
        iter_workflow_frames(sys._getframe())
    ):
        loop.abort(f"{call} in a workflow {advice}")


def _on_audit(
    event: str,
    args: tuple[Any, ...],
    # Bound as defaults, because the hook is still called at exit, after globals are cleared.
    forbidden: dict[str, str] = _FORBIDDEN_AUDIT_EVENTS,
    get_loop: Callable[[], object] = get_running_loop_or_none,
) -> None:
    if event not in forbidden or get_loop() is None:
        return
    if not (event == "open" and _reads_installed_data(*args)):
        name = event.removeprefix("builtins.").removesuffix(".__new__")
        _report_violation(f"{name}()", forbidden[event])


def _reads_installed_data(path: object, mode: object, flags: int) -> bool:
    """Time zones and a library's data files are allowed: like code, only a deploy changes them."""
    name = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(name, str) or flags & (os.O_WRONLY | os.O_RDWR):
        return False
    return is_third_party(name) or name.startswith(zoneinfo.TZPATH)


def _on_start(code: CodeType, offset: int) -> object:
    if code in _FORBIDDEN_FUNCTIONS:
        _report_violation(*_FORBIDDEN_FUNCTIONS[code])
        return None
    filename = code.co_filename
    if code.co_qualname == _DATACLASS_CONSTRUCTOR_NAME:
        set_local_events(code, EVENTS.PY_RETURN, enabled=True)
    if code.co_name != "<module>" and (filename in _RANDOM_MODULE_FILES or is_user_code(filename)):
        is_known = filename.startswith(tuple(integrated_directories))
        if not (is_known and _SUSPECT_NAMES.isdisjoint(code.co_names)):
            set_local_events(code, EVENTS.CALL, enabled=True)
    return DISABLE


def _on_call(code: CodeType, offset: int, callee: object, first_arg: object) -> object:
    if violation := _find_violation(callee, first_arg):
        if violation[1] is not FILE:
            _report_violation(*violation)
        elif not is_third_party(code.co_filename):  # a library may look for its configuration
            _report_violation(*violation, min_rules_version=2)
        return None
    if callee is time.strftime and code.co_code[offset : offset + 2] == _ONE_ARGUMENT_CALL:
        _report_violation("time.strftime() without a time", CLOCK)
        return None
    if isinstance(get_running_loop_or_none(), WorkflowLoop):
        return None
    # In `random`, the global generator uses the same call sites as a seeded one.
    is_in_random = code.co_filename in _RANDOM_MODULE_FILES
    return None if is_in_random and type(callee) is not FunctionType else DISABLE


def _find_violation(callee: Any, first_arg: Any) -> tuple[str, str] | None:
    """Returns a description of the call and the advice, if workflow code must not make it."""
    callee_type = type(callee)
    if callee_type is BuiltinFunctionType or callee_type is MethodType:
        owner, name = callee.__self__, getattr(callee, "__name__", "")
    elif callee_type is FunctionType or callee_type is MethodDescriptorType:
        owner, name = first_arg, callee.__name__
    elif callee_type is partial:
        return _find_violation(callee.func, callee.args[0] if callee.args else first_arg)
    elif callee is random.Random and _is_omitted(first_arg):
        return "random.Random() without a seed", RANDOM
    else:
        return None
    if owner is _GLOBAL_RANDOM:
        return f"random.{name}()", RANDOM
    if name in _CLOCK_FUNCTIONS or (name in _OPTIONAL_TIME_FUNCTIONS and _is_omitted(first_arg)):
        return (f"time.{name}()", CLOCK) if owner is time else None
    if name in ("now", "utcnow", "today"):
        is_date = isinstance(owner, type) and issubclass(owner, datetime.date)
        return (f"{owner.__name__}.{name}()", CLOCK) if is_date else None
    if name in ("urandom", "getrandom") and callee_type is BuiltinFunctionType:
        return f"os.{name}()", RANDOM
    if name in _IO_METHODS and type(owner).__module__ in _CONNECTION_MODULES:
        return f"{type(owner).__name__}.{name}()", IO
    if name in _FILE_STATUS_FUNCTIONS and getattr(callee, "__module__", "") in _FILE_STATUS_MODULES:
        path = owner if callee_type is MethodType else first_arg
        return None if _reads_installed_data(path, "r", os.O_RDONLY) else (f"{name}()", FILE)
    if name in _FILE_READ_METHODS and _is_open_file(owner):
        is_allowed = _reads_installed_data(owner.name, "r", os.O_RDONLY)
        return None if is_allowed else (f"{type(owner).__name__}.{name}()", FILE)
    return None


def _is_open_file(stream: Any) -> bool:
    while type(stream) in (io.TextIOWrapper, io.BufferedReader, io.BufferedRandom):
        stream = stream.buffer if type(stream) is io.TextIOWrapper else stream.raw
    return type(stream) is io.FileIO


def _is_omitted(argument: object) -> bool:
    return argument is MISSING or argument is None


def _on_model_built(code: CodeType, offset: int, returned: object) -> None:
    """Pydantic calls a factory such as `datetime.now` from unmonitored compiled code."""
    if not isinstance(get_running_loop_or_none(), WorkflowLoop):
        return
    variables = sys._getframe(1).f_locals
    if code.co_qualname == _DATACLASS_CONSTRUCTOR_NAME:
        _check_dataclass_defaults(
            type(variables[code.co_varnames[0]]), variables["args"], variables["kwargs"]
        )
        return
    model = variables.get("self") if returned is None else returned
    if isinstance(model, BaseModel) and _may_hold_varying_defaults(type(model)):
        _check_defaults(model, set())


def _check_dataclass_defaults(cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    fields = cls.__pydantic_fields__
    positional_names = [name for name in fields if not fields[name].kw_only][: len(args)]
    for name, (call, advice) in _list_varying_defaults(cls):
        if name not in (*positional_names, *kwargs) and not fields[name].validation_alias:
            _report_violation(f"{call}, the default of {cls.__name__}.{name},", advice, 2)


def _check_defaults(value: object, seen: set[int]) -> None:
    """Recurses, because pydantic builds nested models from dicts without calling Python code."""
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, BaseModel):
        provided = value.model_fields_set
        for field, (call, advice) in _list_varying_defaults(type(value)):
            if field not in provided and type(provided) is not DecodedFieldSet:
                _report_violation(f"{call}, the default of {type(value).__name__}.{field},", advice)
        value = vars(value)
    if isinstance(value, dict | list | tuple):
        for member in value.values() if isinstance(value, dict) else value:
            _check_defaults(member, seen)


@cache
def _may_hold_varying_defaults(model: type[BaseModel]) -> bool:
    hints: list[Any] = [model]
    for hint in hints:
        members = list(get_args(hint))
        if isinstance(hint, type) and issubclass(hint, BaseModel):
            if _list_varying_defaults(hint):
                return True
            members = [field.annotation for field in hint.model_fields.values()]
        hints.extend(member for member in members if not any(member is seen for seen in hints))
    return False


@cache
def _list_varying_defaults(model: Any) -> list[tuple[str, tuple[str, str]]]:
    return [
        (name, violation)
        for name, field in model.__pydantic_fields__.items()
        if (violation := _find_violation(field.default_factory, MISSING))
    ]
