"""Finds the function or definition that a decorator's wrapper holds.

A wrapper need not set `__wrapped__`: it may keep the original in a closure, an attribute or a
`partial`. The search follows the garbage collector's references, so it runs no user code and
evaluates no lazy proxy.
"""

import gc
import inspect
from collections.abc import Iterator
from types import FrameType, FunctionType, ModuleType
from typing import Any

MAX_VISITED_OBJECTS = 200  # A callable such as a web application reaches most of the heap.


def has_type(value: object, cls: Any) -> bool:
    """Is like `isinstance`, which would evaluate a lazy proxy by reading its `__class__`."""
    return issubclass(type(value), cls)


def iter_wrapped(wrapper: object) -> Iterator[Any]:
    """Yields `wrapper`, then the objects that it holds, nearest first. A class holds its bases."""
    if has_type(wrapper, type):
        yield from inspect.getmro(wrapper)  # type: ignore[arg-type]
        return
    is_wrapper = callable(wrapper) or hasattr(type(wrapper), "__get__")
    values, visited_ids = [wrapper], {id(wrapper)}
    for value in values:
        yield value
        for referent in _list_referents(value) if is_wrapper else ():
            if len(values) == MAX_VISITED_OBJECTS:
                break
            if gc.is_tracked(referent) and id(referent) not in visited_ids:
                visited_ids.add(id(referent))
                values.append(referent)


def iter_functions(wrapper: object) -> Iterator[FunctionType]:
    return (value for value in iter_wrapped(wrapper) if type(value) is FunctionType)


def find_marker(wrapper: object, attribute: str) -> Any:
    """Returns the `attribute` that Perdure set on a function, if `wrapper` copies or proxies it."""
    if has_type(wrapper, type | FunctionType):
        return vars(wrapper).get(attribute)
    if any(attribute in vars(function) for function in iter_functions(wrapper)):
        return getattr(wrapper, attribute, None)
    return None


def wraps_async(function: Any) -> bool:
    """Returns whether `function` is an `async def`, or declares that it wraps one."""
    return inspect.iscoroutinefunction(inspect.unwrap(function, stop=inspect.iscoroutinefunction))


def _list_referents(value: Any) -> list[object]:
    if type(value) is FunctionType:
        return [vars(value), *(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__]
    return [] if has_type(value, type | ModuleType | FrameType) else gc.get_referents(value)
