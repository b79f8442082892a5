"""botocore's service model of SWF, and the validation of a request against it."""

import re
from collections.abc import Awaitable, Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

from botocore.loaders import Loader
from botocore.model import ServiceModel, Shape

from perdure.shared.protocol.limits import PRIORITY_RANGE
from perdure.swf.faults import Fault, ValidationFault

type Json = dict[str, Any]
type Operation = Callable[[Call], Awaitable[Json]]

SERVICE = ServiceModel(Loader().load_service_model("swf", "service-2"), "swf")
MAX_LISTED_ERRORS = 20
CLOSE_DECISION_TYPES = {
    "CompleteWorkflowExecution",
    "FailWorkflowExecution",
    "CancelWorkflowExecution",
    "ContinueAsNewWorkflowExecution",
}

_JSON_TYPES: dict[str, tuple[type, ...]] = {
    "structure": (dict,),
    "list": (list,),
    "string": (str,),
    "boolean": (bool,),
    "integer": (int,),
    "long": (int,),
    "timestamp": (int, float),
}


class Call(dict[str, Any]):
    """The validated parameters of an API call. `id` is the same each time an SDK retries it."""

    id: str
    region: str  # the one that the request was signed for


class _Rule(NamedTuple):
    is_valid: Callable[[str], object]
    requirement: str


_DURATION = _Rule(re.compile(r"[0-9]+|NONE").fullmatch, "must be a whole number or NONE")
_SECONDS = _Rule(re.compile(r"[0-9]+").fullmatch, "must be a whole number of seconds")
_PRIORITY = _Rule(
    lambda text: re.fullmatch(r"[-+]?[0-9]{1,10}", text) and int(text) in PRIORITY_RANGE,
    "must be a 32-bit integer",
)
_IDENTIFIER = _Rule(
    re.compile(r"(?!arn\Z)[^:/|\x00-\x1f\x7f-\x9f]*").fullmatch,
    "must not be 'arn' or contain ':', '/', '|' or a control character",
)
_TRIMMED = _Rule(lambda text: text == text.strip(), "must not start or end with whitespace")
_TAG_TEXT = _Rule(
    re.compile(r"[\w\s.:/=+@-]*").fullmatch,
    "may hold only letters, digits, whitespace and _ . : / = + - @",
)
# The model states these rules only in prose. A key is "Structure.member", or else a shape's name.
_RULES = {
    "DurationInSecondsOptional": [_DURATION],
    "DurationInDays": [_DURATION],
    "DurationInSeconds": [_SECONDS],
    "TaskPriority": [_PRIORITY],
    "ResourceTagKey": [_TAG_TEXT],
    "ResourceTagValue": [_TAG_TEXT],
    "TaskList.name": [_IDENTIFIER],
    "RegisterDomainInput.name": [_TRIMMED, _IDENTIFIER],
    "RegisterActivityTypeInput.name": [_IDENTIFIER],
    "RegisterActivityTypeInput.version": [_IDENTIFIER],
    "RegisterWorkflowTypeInput.name": [_IDENTIFIER],
    "RegisterWorkflowTypeInput.version": [_IDENTIFIER],
    "StartWorkflowExecutionInput.workflowId": [_IDENTIFIER],
    "StartChildWorkflowExecutionDecisionAttributes.workflowId": [_IDENTIFIER],
    "ScheduleActivityTaskDecisionAttributes.activityId": [_IDENTIFIER],
    "StartTimerDecisionAttributes.timerId": [_IDENTIFIER],
}


@cache
def get_shape(name: str) -> Shape:
    return SERVICE.shape_for(name)


def build_attributes_key(type_name: str, suffix: str) -> str:
    """Returns a member name such as `startTimerDecisionAttributes`."""
    return f"{type_name[0].lower()}{type_name[1:]}{suffix}Attributes"


def validate_request(value: Any, shape: Shape) -> Json:
    """Returns `value` without null and unknown members, or raises a fault in AWS's wording."""
    errors: list[str] = []
    request: Json = _validate_value(value, shape, "", "", errors)
    if errors:
        summary = f"{len(errors)} validation error{'s' if errors[1:] else ''} detected"
        raise ValidationFault(f"{summary}: {'; '.join(errors[:MAX_LISTED_ERRORS])}")
    return request


def _validate_value(value: Any, shape: Shape, path: str, member_key: str, errors: list[str]) -> Any:
    type_name = shape.type_name
    if type(value) not in _JSON_TYPES[type_name]:
        problem = f"must be of type {type_name}, not {type(value).__name__}"
        raise Fault("SerializationException", f"{path or 'The request'} {problem}")
    if type_name == "structure":
        return _validate_members(value, shape, f"{path}." if path else "", errors)
    if type_name not in ("boolean", "timestamp"):
        requirements = _iter_unmet_requirements(value, shape, member_key)
        errors += [_format_error(f"'{str(value)[:300]}'", path, text) for text in requirements]
    if type_name != "list":
        return value
    items = [
        _validate_value(item, shape.member, f"{path}.{number}.member", "", errors)
        for number, item in enumerate(value, 1)
    ]
    if shape.name == "DecisionList" and any(
        decision.get("decisionType") in CLOSE_DECISION_TYPES for decision in items[:-1]
    ):
        raise ValidationFault("Close must be last decision in list")
    return items


def _iter_unmet_requirements(value: Any, shape: Shape, member_key: str) -> Iterator[str]:
    limits = shape.metadata
    size, measure = (value, "value") if type(value) is int else (len(value), "length")
    if size < limits.get("min", size):
        yield f"must have {measure} greater than or equal to {limits['min']}"
    # A token contains its workflow id, whose multi-byte characters can exceed the model's limit.
    if size > limits.get("max", size) and shape.name not in ("TaskToken", "PageToken"):
        yield f"must have {measure} less than or equal to {limits['max']}"
    if "enum" in limits and value not in limits["enum"]:
        yield f"must satisfy enum value set: [{', '.join(limits['enum'])}]"
    for rule in _RULES.get(member_key) or _RULES.get(shape.name, []):
        if not rule.is_valid(value):
            yield rule.requirement


def _validate_members(value: Json, shape: Shape, path_prefix: str, errors: list[str]) -> Json:
    if shape.name == "Decision" and (decision_type := value.get("decisionType")):
        key = build_attributes_key(str(decision_type), "Decision")
        if key in shape.members and value.get(key) is None:
            value = {**value, key: {}}  # so that its required members are reported
    members = {}
    for name, member_shape in reversed(shape.members.items()):  # AWS reports them in this order
        item, path = value.get(name), path_prefix + name
        if item is None:
            if name in shape.required_members:
                errors.append(_format_error("null", path, "must not be null"))
        elif item != "" or member_shape.name != "DurationInSecondsOptional":
            key = f"{shape.name}.{name}"
            members[name] = _validate_value(item, member_shape, path, key, errors)
    return members


def _format_error(value_text: str, path: str, requirement: str) -> str:
    return f"Value {value_text} at '{path}' failed to satisfy constraint: Member {requirement}"
