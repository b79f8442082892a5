"""The ids by which decisions and messages refer to each type of pending item."""

from perdure.shared.protocol import state as records
from perdure.shared.protocol.state import AnyItem, PendingItem
from perdure.shared.protocol.value_types import ParentRef

AWAITED_ATTEMPT_ID = "awaited"
RUN_PERMIT_ID = "run"

type ItemId = str | int | ParentRef
type ItemLookupKey = tuple[type[PendingItem], ItemId]


def list_lookup_keys(item: AnyItem) -> tuple[ItemLookupKey, ...]:
    cls = type(item)
    if type(item) is records.OpenActivity:
        return ((cls, item.scheduled_event.activity_id),)
    match item:
        case records.OpenTimer():
            return ((cls, item.timer_id),)
        case records.OpenChild(close_policy=None):
            return ((cls, item.parent_ref),)
        case records.OpenChild():
            return (cls, item.parent_ref), (cls, item.workflow_id)
        case records.CompletionSubscriber():
            return ((cls, item.subscriber_ref),)
        case records.OpenUpdate():
            return ((cls, item.update_id),)
        case records.QueuedUpdate():
            return ((cls, item.update.request_id),)
        case records.RunPermit():
            return ((cls, RUN_PERMIT_ID),)
        case records.AbandonedAttempt():
            item_ids = item.nonce, item.permit_id, AWAITED_ATTEMPT_ID if item.is_awaited else 0
            return tuple((cls, item_id) for item_id in item_ids if item_id)
        case records.Permit():
            return ((cls, item.permit_id),)
        case records.ReusableResult():
            return ((cls, item.call_hash),)
    return ()
