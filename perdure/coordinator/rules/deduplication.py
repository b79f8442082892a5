"""Makes a request take effect once, and never after it was rejected.

The reply to a request is saved, whether it is a success or a rejection. Each copy of the request
carries a tick of its shard's clock, and is dropped if that tick is older than the lifetime. A
record outlives the tick of every copy, so a copy either finds the record or has expired:

- A client's copies carry a tick from before the record was saved. If one has a later tick, as a
  retry by an SWF client does, the record is saved again.
- An outbox resends without a time limit, and gives each batch a recent tick. Its record starts its
  last lifetime once the store shows that the sender has committed the reply.
- A fork resends its source's requests, so the record of a decision's successful request does not
  start to expire until the receiving run is deleted.
"""

from collections.abc import Callable

from msgspec.structs import replace

from perdure.coordinator.internal_messages import ExpireRecord
from perdure.coordinator.state.mutable_state import MutableState
from perdure.shared.protocol.requests import (
    Cancel,
    ChangeRequest,
    ErrorCode,
    Reply,
    RequestExpired,
    Signal,
    Start,
)
from perdure.shared.protocol.state import OpenUpdate

type RequestHandler = Callable[[MutableState, str, ChangeRequest], Reply | None]


def is_expired(state: MutableState, tick: int | None) -> bool:
    """Release 0.1.0 sends no tick."""
    return tick is not None and tick < state.clock.oldest_valid_tick


def apply_client_request(
    state: MutableState, sender: str, request: ChangeRequest, handler: RequestHandler
) -> Reply | RequestExpired | None:
    request_id = request.request_id
    if record := state.get_saved_reply(request_id):
        tick = state.clock.tick if request.tick is None else request.tick
        if record.saved_tick is not None and record.saved_tick < tick:
            state.save_reply(record)
        # A duplicate start may still have to wait for the outcome, so its handler deduplicates it.
        if type(request) is Start and record.error_code is None:
            return handler(state, sender, request)
        return replace(record, saved_tick=None)
    if is_expired(state, request.tick) and not _is_in_progress(state, request_id):
        return RequestExpired(request_id, state.clock.tick)
    reply = handler(state, sender, request)
    if reply is None or reply.error_code is None:
        return reply
    # A full store must not grow. `ShardClock.full_tick` keeps the copies from starting a run.
    has_message = type(request) is Start and (request.signal or request.update)
    if reply.error_code is ErrorCode.STORE_FULL and not has_message:
        return reply
    is_accepted = state.get_saved_reply(request_id) or state.run.start_request_id == request_id
    return reply if is_accepted else state.save_reply(reply)


def apply_outbox_request(
    state: MutableState, source: str, request: ChangeRequest, handler: RequestHandler
) -> Reply | None:
    """Returns None if the sender must resend the request later."""
    success_id, rejection_id = request.request_id, get_rejection_record_id(request)
    old_record = state.get_saved_reply(rejection_id) or state.get_saved_reply(success_id)
    reply = old_record or handler(state, source, request)
    if reply is None or reply.error_code is ErrorCode.OVER_LIMIT:
        return None
    is_rejection = reply.error_code is not None
    if reply.outbox_id != source and (is_rejection or state.get_saved_reply(success_id)):
        is_expiring = old_record is not None and old_record.saved_tick is not None
        expires = is_rejection or is_expiring or rejection_id == success_id
        record_id = rejection_id if is_rejection else success_id
        state.save_reply(replace(reply, outbox_id=source), record_id, expires=expires)
    return reply


def get_rejection_record_id(request: ChangeRequest) -> str:
    """A decision's rejection applies only to the run that sent it, so that a fork can succeed."""
    match request:
        case Start(parent=ref) | Signal(external=ref) | Cancel(external=ref) if ref is not None:
            return f"{request.request_id}@{ref.run_id}"
    return request.request_id


def expire_record(state: MutableState, expiry: ExpireRecord) -> None:
    state.remove_expiry_entry(expiry.tick, expiry.record_id)
    record = state.get_saved_reply(expiry.record_id)
    if record is None or record.saved_tick != expiry.tick:
        return  # it was saved again, with another entry
    if record.outbox_id is None:
        state.delete_saved_reply(expiry.record_id)
    else:
        outbox_id = record.outbox_id if expiry.is_in_outbox else None
        state.save_reply(replace(record, outbox_id=outbox_id), expiry.record_id)


def _is_in_progress(state: MutableState, request_id: str) -> bool:
    """Whether the state shows that the request has arrived, although it has no record."""
    is_update = request_id in state.updates or state.find_item(OpenUpdate, request_id) is not None
    return is_update or request_id == state.run.start_request_id
