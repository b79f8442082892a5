"""The text form of a task token, which is safe in a URL and on a command line."""

from base64 import b64decode, urlsafe_b64encode

import msgspec

from perdure.shared.protocol.value_types import TaskToken


def encode_token(task_token: TaskToken) -> str:
    return urlsafe_b64encode(msgspec.msgpack.encode(task_token)).decode().rstrip("=")


def decode_token(token: str) -> TaskToken:
    return decode_token_as(token, TaskToken)


def decode_token_as[T: TaskToken](token: str, token_type: type[T]) -> T:
    """Raises `ValueError` for text that `encode_token` did not produce."""
    text = token.strip()
    try:
        packed = b64decode(text + "=" * (-len(text) % 4), altchars="-_", validate=True)
        return msgspec.msgpack.decode(packed, type=token_type)
    except ValueError, msgspec.MsgspecError:
        raise ValueError(f"{text[:40]!r} is not a task token, or is truncated") from None
