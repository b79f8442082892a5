"""An app: the workflows and activities that a process serves, its resources and interceptors."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any

from perdure.shared.definitions import ActivityDefinition, WorkflowDefinition, define_activity
from perdure.shared.definitions.activities import is_async
from perdure.shared.definitions.discovery import (
    get_target,
    iter_module_definitions,
    list_definitions,
    locate_definition,
)
from perdure.shared.definitions.resources import Resource, order_resources
from perdure.shared.definitions.workflows import Definition, explain_wrapper, find_workflow
from perdure.shared.definitions.wrappers import has_type, wraps_async
from perdure.shared.errors import AppError, PayloadError, truncate_line
from perdure.shared.interception import BaseInterceptor
from perdure.shared.module_loader import load_module

type NameAndVersion = tuple[str, str]
type Mock = Callable[..., Any] | Resource[Any]


class App:
    """Collects definitions from modules, module names, paths, definitions, apps and lists."""

    def __init__(self, *sources: object, mocks: Mapping[Any, Mock] | None = None) -> None:
        self.activities: dict[NameAndVersion, ActivityDefinition[..., Any]] = {}
        self.workflows: dict[NameAndVersion, WorkflowDefinition] = {}
        self.interceptors: list[BaseInterceptor] = []  # outermost first
        self.resource_mocks: dict[Resource[Any], Callable[[], Any]] = {}
        self._resources: dict[Resource[Any], None] = {}
        self.modules: list[ModuleType] = []
        self._add_source(sources)
        for target, mock in (mocks or {}).items():
            self._add_mock(target, mock)

    @property
    def sources(self) -> list[str]:
        """The paths or names from which another process can load the same modules."""
        return [getattr(module, "__file__", None) or module.__name__ for module in self.modules]

    @property
    def definitions(self) -> list[Definition]:
        return [*self.activities.values(), *self.workflows.values()]

    def list_resources(self) -> dict[Resource[Any], Callable[[], Any]]:
        """Includes those that only an activity or an interceptor names. See `order_resources`."""
        methods = [getattr(i, "intercept_activity", None) for i in self.interceptors]
        roots = [*self._resources, *self.activities.values(), *methods]
        return order_resources(roots, self.resource_mocks)

    def find_global(self, value: object) -> tuple[str, str] | None:
        """Returns the source and the name by which another process can load `value`, if any."""
        for module in [sys.modules.get(getattr(value, "__module__", "")), *self.modules]:
            for name, candidate in vars(module).items() if module else ():
                if module and candidate is value:
                    return getattr(module, "__file__", None) or module.__name__, name
        return None

    def get_workflow(self, name: str) -> WorkflowDefinition:
        """Matches the last version with this workflow name, or else a function or class name."""
        for definition in reversed(self.workflows.values()):
            if definition.name == name:
                return definition
        for definition in self.workflows.values():
            if getattr(definition.cls or definition.function, "__name__", None) == name:
                return definition
        known = sorted({name for name, _ in self.workflows if not name.startswith("perdure.")})
        is_activity = any(activity.name == name for activity in self.activities.values())
        problem = "is an activity" if is_activity else "is unknown"
        raise AppError(f"workflow {name!r} {problem}; the app has {', '.join(known) or 'none'}")

    def _add_source(self, source: object) -> None:
        if isinstance(source, str | os.PathLike):
            source = load_module(source)
        if isinstance(source, App):
            for definition in source.definitions:
                self._add_definition(definition)
            self._add_source([*source._resources, *source.interceptors])
            self.resource_mocks |= source.resource_mocks
            for module in source.modules:
                self._add_module(module)
        elif isinstance(source, ModuleType):
            self._add_module(source)
            for definition in iter_module_definitions(source):
                self._add_definition(definition)
            values = list(vars(source).values())
            self._add_source([v for v in values if has_type(v, Resource | BaseInterceptor)])
        elif isinstance(source, Resource | BaseInterceptor):
            if isinstance(source, Resource):
                self._resources[source] = None
            elif not any(source is other for other in self.interceptors):
                self.interceptors.append(source)
            if module := sys.modules.get(source.__module__):  # type: ignore[assignment]
                self._add_module(module)
        elif isinstance(source, type) and issubclass(source, BaseInterceptor):
            raise AppError(f"{source.__name__} is a class; pass an instance, {source.__name__}()")
        elif isinstance(source, Iterable) and not isinstance(source, type | bytes):
            for nested_source in source:
                self._add_source(nested_source)
        elif definitions := list_definitions(source):
            for definition in definitions:
                self._add_definition(definition)
        else:
            label = getattr(source, "__qualname__", None) or truncate_line(repr(source), 80)
            reason = explain_wrapper(source)
            raise AppError(f"{label} is not a module, a workflow or an activity{reason}")

    def _add_definition(self, definition: Definition) -> None:
        if isinstance(definition, WorkflowDefinition):
            self._register_definition("workflow", self.workflows, definition)
        elif definition.function is not None:
            self._register_definition("activity", self.activities, definition)

    def _register_definition(self, label: str, registry: dict[Any, Any], definition: Any) -> None:
        existing = registry.setdefault((definition.name, definition.version), definition)
        if get_target(existing) is not get_target(definition):
            if label == "workflow" and existing.signature is definition.signature:
                raise AppError(
                    f"{locate_definition(definition)}: the app has workflow {definition.name} "
                    "both with and without a wrapper; expected only the one that should run"
                )
            raise AppError(
                f"two {label} definitions are named {definition.name!r}, at "
                f"{locate_definition(existing)} and {locate_definition(definition)}; "
                "give one another name= or version="
            )
        signatures = [definition.signature]
        if isinstance(definition, WorkflowDefinition):
            for handlers in (definition.signals, definition.queries, definition.updates):
                signatures += [handler.signature for handler in handlers.values()]
        try:
            for signature in signatures:
                signature.resolve_hints()
        except PayloadError as error:
            raise AppError(f"{locate_definition(definition)}: {error}") from None
        if module := sys.modules.get(getattr(definition.function, "__module__", "")):
            self._add_module(module)

    def _add_module(self, module: ModuleType) -> None:
        if module not in self.modules and not module.__name__.startswith("perdure."):
            self.modules.append(module)

    def _add_mock(self, target: Any, mock: Any) -> None:
        """Keeps the hints and options of `target`, so payloads are encoded as in production."""
        if isinstance(mock, Resource):
            mock = mock.function
        if not callable(mock):
            raise AppError(f"the mock for {target!r} must be a function, not {mock!r}")
        if isinstance(mock, ActivityDefinition) and mock.function is not None:
            mock = mock.function
        if isinstance(target, str):
            activities = [value for key, value in self.activities.items() if key[0] == target]
            workflows = [value for key, value in self.workflows.items() if key[0] == target]
            # An activity that the app calls only by name has no hints except those of its mock.
            for definition in activities or workflows or [define_activity(name=target)(mock)]:
                self._add_mock(definition, mock)
        elif isinstance(target, ActivityDefinition):
            key = (target.name, target.version)
            original = self.activities.get(key, target.original)
            self.activities[key] = ActivityDefinition(
                original.spec, original.signature, mock, original.concurrency
            )
        elif isinstance(target, Resource):
            self._resources[target], self.resource_mocks[target] = None, mock
        elif workflow := find_workflow(target):
            if not (is_async(mock) or wraps_async(mock)):
                raise AppError(f"the mock for workflow {workflow.name} must be an async def")
            replacement = WorkflowDefinition(workflow.spec, workflow.signature, mock)
            self.workflows[workflow.name, workflow.version] = replacement
        else:
            raise AppError(f"{target!r} cannot be mocked: it is not an activity or a workflow")
