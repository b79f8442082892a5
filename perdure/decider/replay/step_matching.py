"""Pairs the decisions of one batch with its recorded events, when their order has changed.

No result arrives within a batch, so its steps are concurrent, and code that iterates over a set
takes them in another order in each process. A step with a generated id is paired by its content,
and adopts the recorded id. Steps whose order has an effect keep it: those that address one
workflow, and changes of tags.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from perdure.decider.guard.unguarded import call_unguarded
from perdure.decider.replay import stack
from perdure.decider.replay.pending_decisions import (
    PendingDecision,
    describe_step,
    get_spec,
    get_step_id,
)
from perdure.decider.replay.step_comparison import (
    Recorder,
    find_mismatch,
    format_mismatch,
    normalize_json,
)
from perdure.decider.replay.step_labels import (
    add_labels,
    add_variables,
    get_label,
    get_variables,
    has_changed_variable,
)
from perdure.decider.source_locations import SourceLocation
from perdure.shared.errors import PayloadError
from perdure.shared.payloads.comparison import reencode_arguments
from perdure.shared.protocol import decisions as d
from perdure.shared.protocol import events as e

type Pair = tuple[Any, PendingDecision]  # an event and its step

# The most specific is first.
_TIMER_IDENTITIES: tuple[Callable[[Any], Hashable], ...] = (
    lambda timer: timer.control,
    get_label,
    get_variables,
    lambda timer: None,
)


class StepMismatchError(Exception):
    def __init__(self, message: str, step: PendingDecision | None) -> None:
        super().__init__(message)
        self.step = step


def is_positional_match(event: Any, step: PendingDecision, recorder: Recorder) -> bool:
    """Whether `step` can be paired with `event` whatever the batch's later steps are."""
    decision: Any = step.decision
    if not step.has_generated_id:
        return find_mismatch(event, step, recorder) is None
    if type(event) is e.ActivityTaskScheduled:  # the most frequent case, so it formats no text
        return (
            type(decision) is d.ScheduleActivityTask
            and event.input == decision.input
            and event.activity_id == decision.activity_id
            and event.activity == decision.activity
            and (event.control == decision.control or get_label(event) == get_label(decision))
        )
    if get_label(event) != get_label(decision):
        return False
    if type(event) is e.TimerStarted:
        timer = d.StartTimer(event.timer_id, event.start_to_fire_ms, decision.control)
        return step.decision == timer
    return find_mismatch(event, step, Recorder.SAME_BUILD) is None


def get_locations(step: PendingDecision) -> list[SourceLocation]:
    return step.locations or (stack.list_locations(step.task) if step.task else [])


class StepMatcher:
    def __init__(
        self, events: Sequence[e.Event], steps: Sequence[PendingDecision], recorder: Recorder
    ) -> None:
        self._events, self._steps, self._recorder = events, steps, recorder
        self._steps_by_event_id: dict[int, PendingDecision] = {}
        self._paired_steps: set[PendingDecision] = set()
        self._ambiguous_steps: set[PendingDecision] = set()  # paired by their order alone
        self._signatures = {
            spec.name: step.signature for step in steps if (spec := get_spec(step.decision))
        }

    def match_steps(self, history_length: int) -> list[PendingDecision]:
        """Returns the steps in the order of the events, or raises `StepMismatchError`."""
        generated_steps = [step for step in self._steps if step.has_generated_id]
        if any(map(get_label, self._events)):
            add_labels(generated_steps, generated_steps)
            pairs = zip(self._events, self._steps, strict=False)
            if len(self._events) == len(self._steps) and all(
                is_positional_match(event, step, self._recorder) for event, step in pairs
            ):
                return list(self._steps)
        add_variables(generated_steps)
        generated_ids = {get_step_id(step.decision) for step in generated_steps}
        generated_events = [
            event
            for event in self._events
            if hasattr(event, "control") and get_step_id(event) in generated_ids
        ]
        self._pair_timers(
            [event for event in generated_events if type(event) is e.TimerStarted],
            [step for step in generated_steps if type(step.decision) is d.StartTimer],
        )
        self._pair_calls(
            [event for event in generated_events if get_spec(event)],
            [step for step in generated_steps if get_spec(step.decision)],
        )
        for step in self._steps:
            if step.cancelled_step is not None:
                step.adopt_id(step.cancelled_step.decision)
        self._pair_by_key(self._events, self._steps, _get_ordering_key)
        self._check_pairs(history_length)
        steps = [self._steps_by_event_id[event.id] for event in self._events]
        if self._recorder is Recorder.OTHER_BUILD:
            for event, step in zip(self._events, steps, strict=True):
                self._check_setting(event, step)
        return steps

    def _add_pairs(self, pairs: Iterable[Pair]) -> None:
        for event, step in pairs:
            self._steps_by_event_id[event.id] = step
            self._paired_steps.add(step)
            if step.has_generated_id and get_step_id(event)[0] == get_step_id(step.decision)[0]:
                step.adopt_id(event)

    def _list_unpaired(
        self, events: Sequence[e.Event], steps: Sequence[PendingDecision]
    ) -> tuple[list[Any], list[PendingDecision]]:
        return (
            [event for event in events if event.id not in self._steps_by_event_id],
            [step for step in steps if step not in self._paired_steps],
        )

    def _pair_by_key(
        self,
        events: Sequence[e.Event],
        steps: Sequence[PendingDecision],
        get_key: Callable[[Any], Hashable],
    ) -> None:
        """Pairs the unpaired events and steps that have equal keys, in their order."""
        events, steps = self._list_unpaired(events, steps)
        queues: dict[Hashable, list[e.Event]] = defaultdict(list)
        for event in events if steps else ():
            queues[get_key(event)].append(event)
        groups: dict[Hashable, list[PendingDecision]] = defaultdict(list)
        for step in steps if events else ():
            groups[get_key(step.decision)].append(step)
        for key, group in groups.items():
            if queue := queues.get(key):
                has_choice = len(queue) > 1 and len(set(map(_get_setting, queue))) > 1
                if len(queue) != len(group) or (has_choice and not _is_one_sequence(group)):
                    self._ambiguous_steps.update(group)
                self._add_pairs(zip(queue, group, strict=False))

    def _pair_calls(self, events: Sequence[e.Event], steps: Sequence[PendingDecision]) -> None:
        """Tries the most specific key first. The type of a spec tells a child from an activity."""

        def get_call_key(call: Any) -> Hashable:
            spec: Any = get_spec(call)
            return type(spec).__name__, spec.name, normalize_json(getattr(call, "input", None))

        def get_reencoded_key(call: Any) -> Hashable:
            spec: Any = get_spec(call)
            payload = getattr(call, "input", None)
            if signature := self._signatures.get(spec.name):
                try:
                    payload = call_unguarded(reencode_arguments, signature, payload)
                except PayloadError:
                    return object()
            return type(spec).__name__, spec.name, normalize_json(payload)

        key_functions: list[Callable[[Any], Hashable]] = [
            lambda call: (get_call_key(call), get_spec(call), get_label(call)),
            lambda call: (get_call_key(call), get_spec(call)),
        ]
        if self._recorder is not Recorder.SAME_BUILD:
            key_functions += [
                lambda call: (get_call_key(call), _get_setting(call), get_label(call)),
                lambda call: (get_reencoded_key(call), _get_setting(call), get_label(call)),
                lambda call: (get_call_key(call), get_label(call)),
                get_call_key,
                lambda call: (get_reencoded_key(call), get_label(call)),
                get_reencoded_key,
            ]
        for get_key in key_functions:
            self._pair_by_key(events, steps, get_key)

    def _pair_timers(self, events: Sequence[Any], steps: Sequence[Any]) -> None:
        """A timer that is paired by duration fires when the running code expects it to."""
        durations = Counter(_get_setting(step.decision) for step in steps)
        is_unchanged = durations == Counter(map(_get_setting, events))
        uses_duration = is_unchanged or self._recorder is Recorder.SAME_BUILD
        for get_identity in _TIMER_IDENTITIES:

            def get_key(timer: Any, get_identity: Any = get_identity) -> Hashable:
                return get_identity(timer), uses_duration and timer.start_to_fire_ms

            self._pair_by_key(events, steps, get_key)

    def _check_setting(self, event: Any, step: PendingDecision) -> None:
        """A changed setting must not be that of another item in a loop or a fan-out."""
        old, new = _get_setting(event), _get_setting(step.decision)
        if old == new or not (step.has_generated_id and hasattr(event, "control")):
            return
        if has_changed_variable(event, step.decision):
            reason = "its task's variables differ too, as in a loop over a set in another order"
        elif step in self._ambiguous_steps:
            reason = "it cannot be told apart from the steps that started with it"
        else:
            return
        expected, actual = f"{describe_step(event)} with {old}", f"{new}, and {reason}"
        raise StepMismatchError(format_mismatch(event, expected, actual), step)

    def _check_pairs(self, history_length: int) -> None:
        events, steps = self._list_unpaired(self._events, self._steps)
        for event in self._events:
            step = self._steps_by_event_id.get(event.id)
            if step and (message := find_mismatch(event, step, self._recorder)):
                raise StepMismatchError(message, step)
        if events and steps:
            event, step = events[0], steps[0]
            message = format_mismatch(event, describe_step(event), describe_step(step.decision))
            if step.has_generated_id and get_spec(event) and get_spec(step.decision):
                self._add_pairs([(event, step)])  # so that the message shows the arguments
                message = find_mismatch(event, step, self._recorder) or message
            raise StepMismatchError(message, step)
        if events:
            message = format_mismatch(events[0], describe_step(events[0]), "no such step")
            raise StepMismatchError(message, None)
        if steps:
            raise StepMismatchError(
                f"the code no longer matches the decision after event {history_length}: "
                f"expected no further step, got {describe_step(steps[0].decision)}",
                steps[0],
            )


def _get_setting(step: Any) -> str:
    """Describes the options that can differ for each item, and that change a step's effect."""
    if spec := get_spec(step):
        return f"queue {spec.queue!r}" + (f" and context {spec.context}" if spec.context else "")
    return f"a duration of {step.start_to_fire_ms} ms" if hasattr(step, "start_to_fire_ms") else ""


def _is_one_sequence(steps: Sequence[PendingDecision]) -> bool:
    """Whether different lines of one task took the steps, as with a sleep inside a timeout."""
    if len({step.task for step in steps}) > 1:
        return False
    return len({tuple(get_locations(step)) for step in steps}) == len(steps)


def _get_ordering_key(step: Any) -> Hashable:
    """Steps with one key are paired in their order."""
    if hasattr(step, "update_id"):
        return "update", step.update_id
    if hasattr(step, "workflow_id"):
        return "workflow", step.workflow_id
    return describe_step(step)
