"""Resource definitions: generators whose value a worker process keeps open for its activities."""

import functools
import inspect
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any, overload

from perdure.shared.definitions.activities import ActivityDefinition
from perdure.shared.definitions.wrappers import has_type


class Resource[T]:
    is_any_defined = False

    def __init__(self, function: Callable[[], Any]) -> None:
        functools.update_wrapper(self, function, updated=())  # type: ignore[arg-type]
        self.name: str = getattr(function, "__name__", repr(function))
        self.function = function
        Resource.is_any_defined = True

    def __repr__(self) -> str:
        return f"<resource {self.name}>"


@overload
def define_resource[T](function: Callable[[], AsyncIterator[T]], /) -> Resource[T]: ...
@overload
def define_resource[T](function: Callable[[], Iterator[T]], /) -> Resource[T]: ...
def define_resource(function: Callable[[], Any], /) -> Resource[Any]:
    """Defines a generator as a resource: it opens a value, yields it once, and then closes it."""
    label = f"resource {getattr(function, '__name__', repr(function))}"
    original = inspect.unwrap(function) if callable(function) else None
    if not (inspect.isgeneratorfunction(original) or inspect.isasyncgenfunction(original)):
        raise TypeError(f"{label} must be a generator function that yields its value once")
    try:
        inspect.signature(function).bind()
    except TypeError as error:
        raise TypeError(f"{label} is called without arguments, but is {error}") from None
    return Resource(function)


def order_resources(
    roots: Iterable[object], mocks: dict[Resource[Any], Callable[[], Any]]
) -> dict[Resource[Any], Callable[[], Any]]:
    """Returns the resources among `roots` and those that they name, with the function of each.

    A resource follows those that its function names, so that it can use them.
    """
    ordered: dict[Resource[Any], Callable[[], Any]] = {}
    visited_ids: set[int] = set()

    def visit_value(value: Any, package: str | None) -> None:
        if id(value) in visited_ids:
            return
        if has_type(value, Resource):
            visited_ids.add(id(value))
            visit_value(function := mocks.get(value, value.function), None)
            ordered[value] = function
        elif type(function := getattr(value, "__func__", value)) is FunctionType:
            # The search follows the helpers of the same package, and does not enter libraries.
            own_package = str(function.__module__).partition(".")[0]
            if package in (None, own_package):
                visited_ids.add(id(value))
                for referenced in _iter_referenced_values(function):
                    if has_type(referenced, Resource | FunctionType):
                        visit_value(referenced, own_package)

    for root in roots if Resource.is_any_defined else ():
        visit_value(root.function if isinstance(root, ActivityDefinition) else root, None)
    return ordered


def _iter_referenced_values(function: FunctionType) -> Iterator[object]:
    codes = [function.__code__]
    for code in codes:
        codes += [constant for constant in code.co_consts if type(constant) is CodeType]
    names = dict.fromkeys(name for code in codes for name in code.co_names)
    values = [function.__globals__.get(name) for name in names]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The cell is empty.
            values.append(cell.cell_contents)
    for value in values:
        yield from map(vars(value).get, names) if type(value) is ModuleType else [value]
