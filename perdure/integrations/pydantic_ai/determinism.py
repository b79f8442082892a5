"""Gives pydantic-ai a clock and UUIDs that replay. The patches apply only in a workflow.

The library makes ids before it calls any hook, and a workflow can build messages with no agent, so
a hook's scope would not be enough. The guard still detects a clock that these patches miss.
"""

import os
import sys
import time
import uuid
from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, partial
from hashlib import blake2b
from types import ModuleType
from typing import Any

import pydantic_ai
from genai_prices import calc_price
from pydantic_ai import _model_request_attempts, _request_settings, _utils, _uuid

from perdure import workflow
from perdure.decider.event_loop.asyncio_compat import get_running_loop_or_none
from perdure.decider.guard.determinism import integrated_directories
from perdure.decider.replay.execution import Execution, get_current_execution

_PATCHED_PACKAGES = ("pydantic_ai", "pydantic_graph")


def is_in_workflow() -> bool:
    return isinstance(get_running_loop_or_none(), Execution)


def _build_switch(original: Callable[..., Any], replacement: Callable[..., Any]) -> Any:
    def call_either(*args: Any, **kwargs: Any) -> Any:
        return (replacement if is_in_workflow() else original)(*args, **kwargs)

    return call_either


class _WorkflowVariable:
    """Wraps a context variable, to give it another default in a workflow."""

    def __init__(self, variable: ContextVar[Any], default: object) -> None:
        self._variable, self._default = variable, default
        self.set, self.reset = variable.set, variable.reset

    def get(self) -> Any:
        value = self._variable.get()
        return self._default if not value and is_in_workflow() else value


def _generate_uuid(version: int) -> uuid.UUID:
    """Counts by calling function, so that one more call elsewhere changes no other id."""
    execution, frame = get_current_execution(), sys._getframe(2)
    caller = f"{frame.f_globals['__name__']}.{frame.f_code.co_qualname}"
    counts = vars(execution).setdefault("pydantic_ai_uuid_counts", Counter())
    index = counts[caller]
    if not execution.read_only:
        counts[caller] += 1
    seed = f"{execution.workflow_id}/{execution.run_id}/{caller}/{index}".encode()
    value = int.from_bytes(blake2b(seed, digest_size=16).digest())
    if version == 7:  # These sort by time, and then by index.
        value = execution.now_ms << 80 | index % 4096 << 64 | value % 2**64
    return uuid.UUID(int=value, version=version)


def _read_clock_s() -> float:
    return get_current_execution().time()


def _read_clock_ns() -> int:
    return get_current_execution().now_ms * 1_000_000


def _calculate_price(*args: Any, **kwargs: Any) -> Any:
    timestamp = kwargs.pop("genai_request_timestamp", None) or workflow.now()
    return calc_price(*args, **kwargs, genai_request_timestamp=timestamp)


def _copy_module(module: ModuleType, replacements: dict[int, Any]) -> ModuleType:
    copy = ModuleType(module.__name__)
    vars(copy).update({name: replacements.get(id(v), v) for name, v in vars(module).items()})
    return copy


@cache
def install_patches() -> None:
    # The first run's banner reads files, and starts a thread that checks for a new release.
    pydantic_ai.BANNER_ENABLED = False
    functions: dict[Callable[..., Any], Callable[..., Any]] = {
        uuid.uuid4: partial(_generate_uuid, 4),
        _uuid.uuid7: partial(_generate_uuid, 7),
        **dict.fromkeys((time.time, time.monotonic, time.perf_counter), _read_clock_s),
        **dict.fromkeys((time.time_ns, time.perf_counter_ns), _read_clock_ns),
        calc_price: _calculate_price,
        # The warning does not apply: see `credentials`.
        _request_settings.warn_recorded_credential_headers: lambda settings: None,
    }
    replacements = {id(old): _build_switch(old, new) for old, new in functions.items()}
    replacements |= {id(module): _copy_module(module, replacements) for module in (time, uuid)}
    for module_name, module in list(sys.modules.items()):
        if module_name.partition(".")[0] in _PATCHED_PACKAGES:
            for name, value in list(vars(module).items()):
                if id(value) in replacements:
                    setattr(module, name, replacements[id(value)])
    for package in _PATCHED_PACKAGES:
        integrated_directories.append(sys.modules[package].__path__[0] + os.sep)

    # Without threads, a sync callback is called directly.
    for name, default in ("_now_utc_clock", workflow.now), ("_disable_threads", True):
        setattr(_utils, name, _WorkflowVariable(getattr(_utils, name), default))
    attempt_start: Any = _model_request_attempts.AttemptStart
    initialize = attempt_start.__init__
    attempt_start.__init__ = _build_switch(
        initialize, lambda self: initialize(self, workflow.now(), _read_clock_ns())
    )
