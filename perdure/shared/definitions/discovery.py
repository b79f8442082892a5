"""Finds the definitions in a module or a class, and rejects those that a decorator has hidden."""

import inspect
import logging
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from perdure.shared.definitions.activities import ActivityDefinition, format_class_method_error
from perdure.shared.definitions.workflows import (
    Definition,
    WorkflowDefinition,
    bind_workflow,
    find_hidden_definition,
    format_hidden_definition,
)
from perdure.shared.definitions.wrappers import has_type, iter_functions
from perdure.shared.errors import AppError
from perdure.shared.module_loader import format_import_error, format_location

logger = logging.getLogger("perdure")

# Searching `BaseModel` again for each of an app's models would dominate its loading time.
_PACKAGES_WITHOUT_DEFINITIONS = {"pydantic", "msgspec", "builtins", "enum", "typing", "decimal"}
# An integration adds a function that returns the definitions of its library's objects.
definition_finders: list[Callable[[object], list[Definition]]] = []


def iter_module_definitions(module: ModuleType) -> Iterator[Definition]:
    for name in list(vars(module)):
        value = _get_global(module, name)
        definitions = list_definitions(value)
        yield from definitions
        # A helper may hold a definition too, but only a decorator takes the definition's name.
        if not definitions and (hidden := find_hidden_definition(value)):
            for original in iter_originals(hidden):
                if get_namespace(original).get(original.__name__) is value:
                    raise _build_error(hidden, format_hidden_definition(hidden))


def list_definitions(value: Any) -> list[Definition]:
    """Returns the definition of `value`, and for a class also those in its body."""
    if has_type(value, ActivityDefinition):
        return [value.original]
    for find_definitions in definition_finders:
        if definitions := find_definitions(value):
            return definitions
    try:
        workflow = bind_workflow(value)
    except TypeError as error:
        raise _build_error(find_hidden_definition(value), str(error)) from None
    members = _iter_class_definitions(value) if has_type(value, type) else ()
    return [workflow, *members] if workflow else [*members]


def _iter_class_definitions(cls: type) -> Iterator[Definition]:
    members = {
        name: (f"{base.__qualname__}.{name}", member)
        for base in cls.__mro__[-2::-1]
        if str(base.__module__).partition(".")[0] not in _PACKAGES_WITHOUT_DEFINITIONS
        for name, member in vars(base).items()
    }
    for qualified_name, member in members.values():
        value = member.__func__ if type(member) is staticmethod else member
        hidden = find_hidden_definition(value)
        if hidden and any(inner.__qualname__ == qualified_name for inner in iter_originals(hidden)):
            if type(member) is classmethod and isinstance(hidden, ActivityDefinition):
                raise _build_error(hidden, format_class_method_error(hidden.name))
            if not (definitions := list_definitions(value)):
                raise _build_error(hidden, format_hidden_definition(hidden))
            yield from definitions


def iter_originals(definition: Definition) -> Iterator[Any]:
    """Yields the class, or else functions, one of which the user's `def` statement created."""
    cls = definition.cls if isinstance(definition, WorkflowDefinition) else None
    return iter([cls]) if cls else iter_functions(definition.function)


def get_namespace(original: Any) -> dict[str, Any]:
    """Returns the globals of the code that defined the function or class `original`."""
    if isinstance(original, type):
        return getattr(sys.modules.get(original.__module__), "__dict__", {})
    return getattr(original, "__globals__", {})


def get_target(definition: Definition) -> object:
    """Returns the user's object, which identifies a workflow however often it is bound."""
    if isinstance(definition, WorkflowDefinition) and definition.target is not None:
        return definition.target
    return definition


def locate_definition(definition: Any) -> str:
    if code := getattr(inspect.unwrap(definition.function), "__code__", None):
        return format_location(code.co_filename, code.co_firstlineno)
    return repr(definition.function)


def _build_error(definition: Definition | None, message: str) -> AppError:
    return AppError(f"{locate_definition(definition)}: {message}")


def _get_global(module: ModuleType, name: str) -> object:
    """Resolves a lazy import, which may yield a definition or fail on a missing library."""
    try:
        return getattr(module, name)
    except Exception as error:
        reason = format_import_error(error)
        logger.warning("%s.%s does not import: %s", module.__name__, name, reason)
        return None
