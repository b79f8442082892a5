"""Workflow definitions: an `async def`, or a class with an `async def run` and handlers."""

import inspect
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field, replace
from functools import lru_cache
from types import FunctionType, MethodType
from typing import Any, Protocol, overload

from perdure.shared.definitions import handlers
from perdure.shared.definitions.activities import ActivityDefinition
from perdure.shared.definitions.handlers import Handler
from perdure.shared.definitions.methods import collect_handlers, to_method
from perdure.shared.definitions.options import Duration, check_version, to_ms
from perdure.shared.definitions.wrappers import find_marker, has_type, iter_wrapped, wraps_async
from perdure.shared.payloads.signature import Signature
from perdure.shared.protocol.limits import check_name, check_priority
from perdure.shared.protocol.value_types import DEFAULT_QUEUE, RunSpec

WORKFLOW_ATTRIBUTE = "__perdure_workflow__"


class Runnable[F](Protocol):
    @property
    def run(self) -> F: ...


type WorkflowFunction[*Ts, R] = Callable[[*Ts], Coroutine[Any, Any, R]]
# Mypy lets a caller omit parameters that have defaults only if `run` is typed as a Callable.
type WorkflowClass[*Ts, R] = type[Runnable[WorkflowFunction[*Ts, R]]]


class Startable[R](Protocol):
    """An object, such as a graph, that is started as the argument of a built-in workflow."""

    def __perdure_start__(self) -> tuple[WorkflowFunction[Any, R] | str, Any]:
        """Returns the workflow or its name, and the only argument."""


@dataclass(slots=True, eq=False)
class WorkflowDefinition:
    spec: RunSpec
    signature: Signature
    function: Callable[..., Coroutine[Any, Any, Any]] | None = None  # unbound for a class
    cls: type | None = None
    init_takes_arguments: bool = False
    signals: dict[str, Handler] = field(default_factory=dict)
    queries: dict[str, Handler] = field(default_factory=dict)
    updates: dict[str, Handler] = field(default_factory=dict)
    target: object = None  # the user's function or class, with its outer decorators

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def kind(self) -> str:
        return "workflow" if self.spec.activity is None else "activity"

    @property
    def version(self) -> str:
        return self.spec.version

    def __repr__(self) -> str:
        return f"<workflow {self.name}>"


type Definition = WorkflowDefinition | ActivityDefinition[..., Any]


@overload
def define_workflow[T: Callable[..., Any]](target: T, /) -> T: ...
@overload
def define_workflow(
    *,
    name: str | None = None,
    version: str = "",
    queue: str = DEFAULT_QUEUE,
    timeout: Duration | None = None,
    priority: int = 0,
) -> handlers.Decorator: ...
def define_workflow(
    target: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    version: str = "",
    queue: str = DEFAULT_QUEUE,
    timeout: Duration | None = None,
    priority: int = 0,
) -> Any:
    """Defines an `async def`, or a class with `async def run`, as a workflow.

    `queue`, `timeout` and `priority` are the defaults for its starts.
    """

    def attach_definition(target: Callable[..., Any]) -> Callable[..., Any]:
        if not (inspect.isfunction(target) or isinstance(target, type)):
            raise TypeError(f"workflow.define takes an async def or a class, not {target!r}")
        if WORKFLOW_ATTRIBUTE in vars(target):
            raise TypeError(f"{target.__name__} is already a workflow")
        spec = RunSpec(
            check_name("a workflow's name", target.__name__ if name is None else name),
            check_version(version),
            check_name("a queue's name", queue),
            None if timeout is None else to_ms("timeout", timeout, allow_zero=False),
            check_priority(priority),
        )
        if isinstance(target, type):
            definition = _define_class_workflow(spec, target)
        elif wraps_async(target):
            signature = Signature(spec.name, target)
            definition = WorkflowDefinition(spec, signature, target, target=target)
        else:
            raise TypeError(f"workflow {spec.name} must be an async def that returns its result")
        handlers.check_no_keyword_only(f"workflow {spec.name}", definition.signature)
        setattr(target, WORKFLOW_ATTRIBUTE, definition)
        return target

    return attach_definition if target is None else attach_definition(target)


def _define_class_workflow(
    spec: RunSpec, cls: Any, signature: Signature | None = None
) -> WorkflowDefinition:
    run = inspect.getattr_static(cls, "run", None)
    if not wraps_async(run):
        raise TypeError(f"workflow {spec.name} needs a method `async def run(self, ...)`")
    run = to_method(f"{cls.__name__}.run", run)
    signature = signature or Signature(spec.name, run, method=True)
    workflow = WorkflowDefinition(spec, signature, run, cls, target=cls)
    if cls.__init__ is not object.__init__:
        init = Signature("__init__", cls.__init__, method=True)
        # Optional parameters with other names, such as dataclass fields, keep their defaults.
        names = [[p.name for p in method.parameters] for method in (init, workflow.signature)]
        if init.min_arg_count or (init.max_arg_count and names[0] == names[1]):
            label = f"{spec.name}.__init__, if it takes any,"
            handlers.check_same_arguments(label, cls.__init__, workflow.signature)
            workflow.init_takes_arguments = True
    by_kind = {"signal": workflow.signals, "query": workflow.queries, "update": workflow.updates}
    for handler in collect_handlers(cls):
        by_kind[handler.kind][handler.name] = handler
    return workflow


def find_workflow(target: object) -> WorkflowDefinition | None:
    """Returns what `workflow.define` declared for `target`. A subclass does not inherit it."""
    if type(target) is WorkflowDefinition:
        return target
    return None if type(target) is MethodType else find_marker(target, WORKFLOW_ATTRIBUTE)


def bind_workflow(target: Any) -> WorkflowDefinition | None:
    """Is like `find_workflow`, but includes the decorators that ran after `workflow.define`."""
    declared = find_workflow(target)
    if declared is None or declared is target or declared.function is target:
        return declared
    if declared.cls is None:
        return replace(declared, function=target, target=target)
    if not isinstance(target, type):
        raise TypeError(format_hidden_definition(declared))
    return _define_class_workflow(declared.spec, target, declared.signature)


def find_hidden_definition(wrapper: object) -> Definition | None:
    """Returns the nearest definition that `wrapper` holds."""
    for value in iter_wrapped(wrapper):
        if type(value) is ActivityDefinition:
            return value
        if has_type(value, type | FunctionType) and (definition := find_workflow(value)):
            return definition
    return None


def format_hidden_definition(definition: Definition) -> str:
    if isinstance(definition, ActivityDefinition):
        return (
            f"activity {definition.name} is hidden by a wrapper, which would run in the decider; "
            "put @activity.define above every other decorator"
        )
    return (
        f"workflow {definition.name} is hidden by a wrapper; "
        "put @workflow.define above every other decorator"
    )


def explain_wrapper(value: object) -> str:
    """Returns a suffix for the error that `value` is not a definition, if it wraps one."""
    hidden = None if isinstance(value, type) else find_hidden_definition(value)
    return f": {format_hidden_definition(hidden)}" if hidden else ""


def resolve_workflow(target: object) -> WorkflowDefinition:
    """Returns the definition of a decorated function or class, or an untyped one for a name."""
    if isinstance(target, str):
        return _get_untyped_workflow(target)
    if definition := find_workflow(target):
        return definition
    if isinstance(target, ActivityDefinition):
        raise TypeError(f"{target.name} is an activity, not a workflow")
    label = getattr(target, "__qualname__", None) or repr(target)
    advice = explain_wrapper(target) or "; mark it with @workflow.define"
    raise TypeError(f"{label} is not a workflow{advice}")


def define_task(activity: ActivityDefinition[..., Any]) -> WorkflowDefinition:
    """Returns the definition of a standalone task: a run that is one call of `activity`."""
    call, overrides = activity.spec, activity.overrides if activity.function is None else None
    spec = RunSpec(call.name, call.version, call.queue, activity=call, activity_overrides=overrides)
    return WorkflowDefinition(spec, activity.signature, activity.function)


def prepare_start(
    target: object, args: tuple[Any, ...]
) -> tuple[WorkflowDefinition, tuple[Any, ...]]:
    """Returns the workflow and the arguments with which to start `target`."""
    start = getattr(type(target), "__perdure_start__", None)
    if start is None:
        return resolve_workflow(target), args
    if args:
        raise TypeError(f"a {type(target).__name__} is started without arguments")
    workflow, argument = start(target)
    return resolve_workflow(workflow), (argument,)


@lru_cache(maxsize=1024)
def _get_untyped_workflow(name: str) -> WorkflowDefinition:
    spec = RunSpec(check_name("a workflow's name", name))
    return WorkflowDefinition(spec, Signature.create_untyped(name))
