"""Makes the signals and updates that have one caller-supplied id take effect once.

The id gets a deduplication record when its message takes effect, so a rejected message leaves the
id unused. A duplicate's reply has the original's digest, which only a client can decrypt.
"""

from msgspec.structs import replace

from perdure.coordinator.state.mutable_state import MutableState
from perdure.shared.protocol import keys, requests
from perdure.shared.protocol.requests import Reply, Signal, Start, Update


def record_message(state: MutableState, request: Signal | Start | Update) -> None:
    if (message_id := request.message_id) is not None:
        record = Reply(request.request_id, state.run.run_id, original_digest=message_id.digest)
        record = replace(record, original_request_id=request.request_id)
        retain_reply(state, record, keys.build_message_record_id(message_id.id))


def reply_if_duplicate(state: MutableState, request: Signal | Start | Update) -> Reply | None:
    """Saves the reply, because a late copy of `request` can outlive the id's record."""
    if request.message_id is None:
        return None
    record = state.get_saved_reply(keys.build_message_record_id(request.message_id.id))
    if record is None:
        return None
    return state.save_reply(replace(record, request_id=request.request_id, saved_tick=None))


def retain_reply(state: MutableState, reply: Reply, record_id: str = "") -> Reply:
    return state.save_reply(reply, record_id, extra_ticks=requests.MESSAGE_ID_LIFETIME_TICKS)
