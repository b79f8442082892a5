"""Page tokens. Each holds its whole position, so any endpoint can serve the next page."""

from base64 import urlsafe_b64decode, urlsafe_b64encode

import msgspec

from perdure.swf.faults import ValidationFault
from perdure.swf.model import Call, Json

MAX_PAGE_SIZE = 1_000


def get_page_size(call: Call) -> int:
    return call.get("maximumPageSize") or MAX_PAGE_SIZE


def encode_page_token(position: object) -> str:
    return urlsafe_b64encode(msgspec.msgpack.encode(position)).decode()


def decode_page_token[T](call: Call, position_type: type[T]) -> T | None:
    if not (token := call.get("nextPageToken")):
        return None
    try:
        return msgspec.msgpack.decode(urlsafe_b64decode(token), type=position_type)
    except ValueError, msgspec.MsgspecError, RecursionError:
        raise ValidationFault("nextPageToken is not a token that this operation returned") from None


def paginate_by_name(call: Call, field: str, items: dict[tuple[str, str], Json]) -> Json:
    """Returns one page of `items`, sorted by their keys, which are (name, version)."""
    page_size, reverse = get_page_size(call), call.get("reverseOrder", False)
    keys = sorted(items, reverse=reverse)
    if last_key := decode_page_token(call, tuple[str, str]):
        keys = [key for key in keys if (key < last_key if reverse else key > last_key)]
    page: Json = {field: [items[key] for key in keys[:page_size]]}
    if len(keys) > page_size:
        page["nextPageToken"] = encode_page_token(keys[page_size - 1])
    return page
