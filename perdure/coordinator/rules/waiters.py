"""Callers and other workflows that wait for a workflow to close."""

from msgspec.structs import replace

from perdure.coordinator.rules import crash_attribution, decision_scheduling, replies
from perdure.coordinator.state.mutable_state import MutableState
from perdure.shared.protocol import requests
from perdure.shared.protocol.requests import (
    AwaitResult,
    CompletionNotification,
    ErrorCode,
    Reply,
    Request,
    SubscribeToCompletion,
)
from perdure.shared.protocol.state import CompletionSubscriber
from perdure.shared.protocol.value_types import Status


def handle_await(state: MutableState, sender: str, request: AwaitResult) -> Reply | None:
    return await_outcome(state, sender, request, request.run_id)


def await_outcome(
    state: MutableState, sender: str, request: Request, run_id: str | None
) -> Reply | None:
    if run_id is not None and run_id != state.run.run_id:
        lookup = AwaitResult(request.request_id, state.workflow_id, run_id)
        state.context.past_run_lookups.append((sender, lookup))
        return None
    if not state.exists:
        return replies.reject_unless_open(state, request)
    if not state.is_open:
        return Reply(request.request_id, state.run.run_id, state.outcome)
    if state.run.status is Status.STUCK and state.decision_task is not None:
        is_served = state.context.is_served(state.get_route(state.decision_task))
        if not is_served or crash_attribution.crashes_deciders(state):
            return replies.reject_as_stuck(state, request.request_id)
        # The code may have been fixed. If not, the next failure is the caller's reply.
        decision_scheduling.cancel_delay(state)
    add_waiter(state, sender, request)
    return None


def add_waiter(
    state: MutableState, sender: str, request: Request, update_id: str | None = None
) -> None:
    if request.request_id in state.waiters or type(request) in (AwaitResult, requests.AwaitUpdate):
        ack = requests.RequestAck(request.request_id, state.run.run_id, state.clock.tick)
        state.send(sender, ack)
    state.add_waiter(sender, request.request_id, update_id)


def reply_to_waiter(state: MutableState, reply: Reply) -> None:
    if waiter := state.waiters.pop(reply.request_id, None):
        state.send(waiter.address, reply)


def notify_update_waiters(state: MutableState, reply: Reply) -> None:
    for request_id, waiter in list(state.waiters.items()):
        if waiter.update_id == reply.request_id:
            reply_to_waiter(state, replace(reply, request_id=request_id))


def notify_waiters(state: MutableState) -> None:
    for request_id, waiter in state.waiters.items():
        if not waiter.update_id:  # a reload dropped that waiter's update, and it will resend it
            state.send(waiter.address, Reply(request_id, state.run.run_id, state.outcome))
    state.waiters.clear()


def notify_waiters_of_failure(state: MutableState) -> None:
    """An update that still has a waiter was accepted, or was dropped by a reload and is resent."""
    for request_id, waiter in state.waiters.items():
        reply = replies.reject_as_stuck(state, request_id)
        state.send(waiter.address, replace(reply, may_have_effect=bool(waiter.update_id)))
    state.waiters.clear()


def handle_subscription(
    state: MutableState, sender: str, request: SubscribeToCompletion
) -> Reply | None:
    if not state.is_open and state.has_awaited_attempts():
        return None  # the outcome could start a compensation, so the subscriber must ask again
    for entry in state.outbox.entries.get(sender, {}).values():
        sent = entry.request  # it may be from a past run
        if type(sent) is CompletionNotification and sent.subscriber_ref == request.subscriber_ref:
            return Reply(request.request_id, sent.closed_run_id, sent.outcome)
    rejection = replies.reject_unless_open(state, request, start_id=request.start_request_id)
    if rejection and rejection.error_code is ErrorCode.NOT_FOUND:
        return rejection
    if state.is_open and state.find_item(CompletionSubscriber, request.subscriber_ref) is None:
        state.add_item(CompletionSubscriber(state.allocate_key(), 0, request.subscriber_ref))
    return Reply(request.request_id, state.run.run_id, state.outcome)


def notify_subscriber(state: MutableState, subscriber: CompletionSubscriber) -> None:
    assert state.outcome is not None
    state.remove_item(subscriber)
    ref, request_id = subscriber.subscriber_ref, state.context.runtime.generate_id()
    notification = CompletionNotification(
        request_id, ref.workflow_id, ref, state.workflow_id, state.run.run_id, state.outcome
    )
    state.enqueue_request(notification)
