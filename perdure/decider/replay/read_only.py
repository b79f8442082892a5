"""Calls a query or a validator, and detects whether it changed the workflow instance.

An assignment to `self` is rejected. An in-place change shows as a difference between fingerprints
from before and after the call, and the caller then discards this copy of the run.
"""

import asyncio
import dis
import inspect
import io
import pickle
from collections.abc import Callable
from functools import cache, cached_property, partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

from perdure.decider.errors import encode_error
from perdure.decider.event_loop.loop import BYTES_PER_WORK_UNIT, WorkflowLoop
from perdure.decider.replay.decision_buffer import DecisionBuffer
from perdure.decider.replay.interception import call_intercepted, run_without_waiting
from perdure.decider.replay.payloads import decode_request
from perdure.shared.definitions import Handler
from perdure.shared.interception import Chain
from perdure.shared.protocol.value_types import FailureInfo


def call_read_only[T](
    buffer: DecisionBuffer,
    instance: object,
    handler: Handler,
    payload: str | None,
    encode_result: Callable[[Any], T],
    chain: Chain | None = None,
) -> tuple[T | FailureInfo, bool]:
    """Returns the result or a failure, and whether the state changed. Never fails the run."""
    loop = buffer.loop
    method = handler.function if handler.kind == "query" else handler.validator
    read_names, assigned_name = _analyze_self_usage(method.__code__) if method else ([], None)
    if assigned_name:
        return _reject_assignment(handler, assigned_name), False
    attributes = get_attributes(instance)
    # Most methods only read a few attributes, so the others need no fingerprint.
    state = instance
    if read_names is not None and all(name in attributes for name in read_names):
        state = [attributes[name] for name in read_names]
    fingerprint = compute_fingerprint(state)
    loop.work += len(fingerprint or b"") // BYTES_PER_WORK_UNIT
    loop.read_only = True
    outcome: T | FailureInfo
    try:
        args, kwargs = decode_request(buffer, handler.signature, payload)
        if method and chain:
            function = partial(method, instance)
            call = call_intercepted(chain, handler.kind, handler.name, function, args, kwargs)
            result = run_without_waiting(loop, call)
        else:
            result = method(instance, *args, **kwargs) if method else None
        if inspect.iscoroutine(result):
            result.close()
            loop.reject_mutation("schedule work")
        outcome = encode_result(result)
    except BaseException as error:
        outcome = encode_error(error)
    finally:
        loop.read_only = loop.timed_out = False
    if loop.error is not None:
        outcome, loop.error = loop.error.to_failure_info(), None
        return outcome, True
    if assigned_name := _find_reassigned_attribute(instance, attributes):
        return _reject_assignment(handler, assigned_name), True
    return outcome, fingerprint is None or compute_fingerprint(state) != fingerprint


def _reject_assignment(handler: Handler, name: str) -> FailureInfo:
    label = "query" if handler.kind == "query" else "validator of"
    message = f"the {label} {handler.name} assigned to self.{name}; it can only read"
    return FailureInfo("ReadOnly", message)


def get_attributes(instance: object) -> dict[str, Any]:
    slots = getattr(type(instance), "__slots__", ())
    slot_values = {name: getattr(instance, name, None) for name in slots}
    return {**slot_values, **getattr(instance, "__dict__", {})}


def _find_reassigned_attribute(instance: object, before: dict[str, Any]) -> str | None:
    after, missing = get_attributes(instance), object()
    for name in before | after:
        is_cached = isinstance(getattr(type(instance), name, None), cached_property)
        if before.get(name, missing) is not after.get(name, missing) and not is_cached:
            return name
    return None


@cache
def _analyze_self_usage(code: CodeType) -> tuple[list[str] | None, str | None]:
    """Returns the attributes of `self` that the bytecode reads, and one that it assigns, if any.

    The first is None if `self` is also used in another way, such as being passed to a function.
    The second covers `self.items += [1]`, after which the attribute is still the same object.
    """
    if not code.co_argcount:
        return None, None
    self_name, read_names = code.co_varnames[0], []
    escapes = self_name in code.co_cellvars
    instructions = [i for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG"]
    for index, current in enumerate(instructions):
        # Some instructions load two variables. The next instruction operates on the last one.
        variables = current.argval if isinstance(current.argval, tuple) else (current.argval,)
        if ("FAST" in current.opname or "DEREF" in current.opname) and self_name in variables:
            escapes = escapes or self_name in variables[:-1]
            following = instructions[index + 1 : index + 3] if variables[-1] == self_name else []
            match [(instruction.opname, instruction.argval) for instruction in following]:
                case [("STORE_ATTR" | "DELETE_ATTR", name), *_]:
                    return None, name
                case [("COPY", _), ("LOAD_ATTR", name)]:
                    return None, name
                case [("LOAD_ATTR", name), *_]:
                    read_names.append(name)
                case _:
                    escapes = True
    return None if escapes else read_names, None


class _FingerprintPickler(pickle.Pickler):
    """Also accepts what pickle rejects, which is safe because the bytes are never loaded."""

    def reducer_override(self, value: Any) -> Any:
        if value is tuple:
            return NotImplemented
        if isinstance(value, (type, FunctionType, ModuleType, WorkflowLoop)):
            return tuple, (id(value),)
        if isinstance(value, asyncio.Future):
            return tuple, (id(value), value.done())
        try:
            return value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        except TypeError:
            frame = getattr(value, "gi_frame", None)
            return tuple, (repr(value), frame and (frame.f_lasti, dict(frame.f_locals)))


def compute_fingerprint(state: object) -> bytes | None:
    """Returns bytes that stay equal while `state` is unchanged, or None if it cannot be pickled."""
    output = io.BytesIO()
    try:
        _FingerprintPickler(output, pickle.HIGHEST_PROTOCOL).dump(state)
    except Exception:
        return None
    return output.getvalue()
