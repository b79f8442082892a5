"""The calls that interceptors receive, and the chains that run them.

The typed class that users extend is in `perdure.interceptors`, as it refers to the roles' types.
"""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from perdure.shared.errors import truncate_line

type Proceed[C] = Callable[[C], Awaitable[Any]]
type InterceptMethod = Callable[[Any, Proceed[Any]], Awaitable[Any]]

METHOD_NAMES = (
    "intercept_request",
    "intercept_workflow",
    "intercept_handler",
    "intercept_activity",
)


@dataclass(slots=True)
class Call[I]:
    """An interceptor may change `args` and `kwargs`, or pass a changed copy to `proceed`."""

    kind: str
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    info: I


@dataclass(slots=True)
class FunctionCall[I](Call[I]):
    function: Callable[..., Any]  # A wrapper of it runs in the same thread as the function.


@dataclass(frozen=True, slots=True)
class RequestInfo:
    workflow_id: str
    run_id: str | None = None  # if the handle is pinned to one


class BaseInterceptor:
    pass


def mark_default[F](method: F) -> F:
    """Marks a method that only proceeds, so that chains omit it."""
    vars(method)["is_default"] = True
    return method


def check_interceptors(interceptors: Iterable[Any]) -> tuple[BaseInterceptor, ...]:
    if not isinstance(interceptors, Iterable):
        raise TypeError(f"interceptors must be a list, got {truncate_line(repr(interceptors))}")
    checked = tuple(interceptors)
    for interceptor in checked:
        if not isinstance(interceptor, BaseInterceptor):
            actual = truncate_line(repr(interceptor))
            raise TypeError(f"expected an instance of perdure.Interceptor, got {actual}")
    return checked


def list_methods(interceptors: Iterable[BaseInterceptor], name: str) -> list[InterceptMethod]:
    methods = (getattr(interceptor, name) for interceptor in interceptors)
    return [method for method in methods if not hasattr(method, "is_default")]


# By method name: those of the interceptors that apply to the whole process, such as tracing.
_process_methods: dict[str, list[InterceptMethod]] = {name: [] for name in METHOD_NAMES}
# The module and name of each interceptor that activity subprocesses must run in addition.
subprocess_interceptors: list[tuple[str, str]] = []


def add_process_interceptor(interceptor: BaseInterceptor) -> Callable[[], None]:
    """Applies it to every client and role of this process. Returns a function that removes it."""
    added = {name: list_methods([interceptor], name) for name in METHOD_NAMES}

    def remove_interceptor() -> None:
        for name, methods in _process_methods.items():
            methods[:] = [method for method in methods if method not in added[name]]

    for name, methods in added.items():
        _process_methods[name] += methods
    return remove_interceptor


class Chain:
    """One method of the process's interceptors and then of `interceptors`, outermost first."""

    __slots__ = ("_own_methods", "_process_methods")

    def __init__(
        self, interceptors: Iterable[BaseInterceptor], method_name: str, *, own_only: bool = False
    ) -> None:
        self._own_methods = list_methods(interceptors, method_name)
        self._process_methods = [] if own_only else _process_methods[method_name]

    def __bool__(self) -> bool:
        return bool(self._own_methods or self._process_methods)

    def run[C](self, call: C, innermost: Proceed[C]) -> Awaitable[Any]:
        return _call_next([*self._process_methods, *self._own_methods], innermost, call)


def _call_next(
    methods: Sequence[InterceptMethod], innermost: Proceed[Any], call: Any
) -> Awaitable[Any]:
    if not isinstance(call, Call):
        raise TypeError(f"proceed takes the interceptor's call, got {truncate_line(repr(call))}")
    if not methods:
        return innermost(call)
    return methods[0](call, partial(_call_next, methods[1:], innermost))
