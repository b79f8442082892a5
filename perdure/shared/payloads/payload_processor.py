"""Applies the size limit, the user's payload codec and blob offloading to payloads.

Clients, deciders and workers encode the payloads that they send and decode those they receive.
The coordinator sees only the encoded form. An encoded payload starts with `~`, unlike any JSON.
"""

import copy
import pkgutil
from base64 import b64decode, b64encode
from collections.abc import Iterable
from typing import Protocol, Self, runtime_checkable

from msgspec.structs import replace

from perdure.shared.config.settings import Settings
from perdure.shared.errors import PayloadError, SettingsError, truncate_line
from perdure.shared.payloads.blobs import BLOB_PREFIX, BlobStore
from perdure.shared.payloads.payload_fields import list_payload_fields, replace_payload_fields
from perdure.shared.protocol.builds import Gap
from perdure.shared.protocol.limits import MAX_MESSAGE_BYTES, MAX_PAYLOAD_BYTES

CODEC_PREFIX = "~codec:"
ESCAPE_PREFIX = "~text:"
GRAPH_WORKFLOW_NAME = "perdure.graph"


@runtime_checkable
class PayloadCodec(Protocol):
    """Transforms payloads before they are sent and after they are read, as for encryption."""

    def encode(self, data: bytes, /) -> bytes: ...

    def decode(self, data: bytes, /) -> bytes: ...


class PayloadProcessor:
    def __init__(
        self,
        limit: int = MAX_PAYLOAD_BYTES,
        codec: PayloadCodec | None = None,
        blob_store: BlobStore | None = None,
    ) -> None:
        if not 1024 <= limit <= MAX_MESSAGE_BYTES:
            expected = f"from 1,024 to {MAX_MESSAGE_BYTES:,}"
            raise SettingsError(f"PERDURE_PAYLOAD_LIMIT must be {expected}, not {limit:,}")
        self.is_passthrough = codec is None and blob_store is None
        self._codec = codec
        self._blob_store = blob_store
        self._max_inline_bytes = limit
        self.max_bytes = limit if blob_store is None else MAX_MESSAGE_BYTES

    @classmethod
    def from_settings(cls, settings: Settings, codec: PayloadCodec | str | None = None) -> Self:
        codec_source = settings.codec if codec is None else codec
        return cls(
            settings.payload_limit,
            None if codec_source is None else _load_codec(codec_source),
            BlobStore(settings.blob_url, settings.namespace) if settings.blob_url else None,
        )

    def get_workflow_processor(self, name: str) -> Self:
        """Lifts the payload limit for graph runs, whose input and result grow with the graph."""
        if name != GRAPH_WORKFLOW_NAME:
            return self
        processor = copy.copy(self)
        processor.max_bytes = MAX_MESSAGE_BYTES
        return processor

    def redact_gaps(self, gaps: Iterable[Gap]) -> tuple[Gap, ...]:
        """With a codec, withholds the digests of values: a short value is easy to guess from it."""
        if self._codec is None:
            return tuple(gaps)
        return tuple(replace(gap, value_digest="") if gap.kind == "field" else gap for gap in gaps)

    def check_size[T: str | None](self, payload: T, label: str = "the payload") -> T:
        """Returns `payload`, or raises `PayloadError` if it has more than `max_bytes` bytes."""
        if payload is None or 4 * len(payload) <= self.max_bytes:  # UTF-8 uses at most 4 bytes.
            return payload
        if (size_bytes := _count_bytes(payload)) > self.max_bytes:
            advice = "; pass a reference to the data, or set PERDURE_BLOB_URL"
            raise PayloadError(
                f"{label} is {size_bytes:,} bytes, over the limit of {self.max_bytes:,}"
                f"{advice if self.max_bytes < MAX_MESSAGE_BYTES else ''}"
            )
        return payload

    async def decode_payload[T: str | None](
        self, payload: T, reader_id: str | None = None
    ) -> T | str:
        """If `payload` is a blob, it is retained until the workflow `reader_id` releases it too."""
        if payload is None or self.is_passthrough or not payload.startswith("~"):
            return payload
        if not payload.startswith(BLOB_PREFIX):
            return self._decode_inline(payload)
        if self._blob_store is None:
            raise PayloadError("a payload is in blob storage; set PERDURE_BLOB_URL to read it")
        data = await self._blob_store.get(payload, reader_id)
        return self._decode_with_codec(data[1:]) if data.startswith(b"c") else data[1:].decode()

    async def encode_payloads[T](self, record: T, workflow_id: str, *reader_ids: str) -> T:
        """Returns a copy of `record` with every payload, failure message and traceback encoded.

        Sizes are not checked here. The producer of a payload calls `check_size`, so that the error
        reaches the code that created the value.
        """
        if self.is_passthrough:
            return record
        values = [
            await self._encode_or_offload(value, workflow_id, *reader_ids, *recipient_ids)
            if is_payload
            else self._encode_inline(value)
            for value, is_payload, recipient_ids in list_payload_fields(record)
        ]
        return replace_payload_fields(record, values)

    async def decode_payloads[T](self, record: T, reader_id: str | None = None) -> T:
        if self.is_passthrough:
            return record
        values = [
            await self.decode_payload(value, reader_id) if is_payload else self._decode_text(value)
            for value, is_payload, _ in list_payload_fields(record)
        ]
        return replace_payload_fields(record, values)

    async def release_blobs(self, workflow_id: str, references: set[str]) -> None:
        """Removes `workflow_id` as a reader of the blobs, and deletes those with no reader left."""
        if self._blob_store is not None and references:
            await self._blob_store.release(workflow_id, references)

    async def _encode_or_offload(self, payload: str, writer_id: str, *reader_ids: str) -> str:
        if self._blob_store is None or _count_bytes(payload) <= self._max_inline_bytes:
            return self._encode_inline(payload)
        # A blob's first byte is "t" for plain text, or "c" for the output of a codec.
        if self._codec is None:
            data = b"t" + payload.encode()
        else:
            data = b"c" + self._encode_with_codec(payload)
        return await self._blob_store.put(data, writer_id, reader_ids)

    def _encode_inline(self, text: str) -> str:
        if self._codec is not None:
            return CODEC_PREFIX + b64encode(self._encode_with_codec(text)).decode()
        return ESCAPE_PREFIX + text if text.startswith("~") else text

    def _decode_inline(self, text: str) -> str:
        if not text.startswith(CODEC_PREFIX):
            return text.removeprefix(ESCAPE_PREFIX)
        try:
            data = b64decode(text[len(CODEC_PREFIX) :], validate=True)
        except ValueError:
            raise PayloadError(f"a {CODEC_PREFIX} payload is not valid base64") from None
        return self._decode_with_codec(data)

    def _decode_text(self, text: str) -> str:
        """Decodes a failure's message or traceback. A decoding error must not hide the failure."""
        try:
            return self._decode_inline(text)
        except PayloadError as error:
            return f"<{error}>"

    def _encode_with_codec(self, text: str) -> bytes:
        assert self._codec is not None
        try:
            return bytes(memoryview(self._codec.encode(text.encode())))
        except Exception as error:
            problem = f"could not encode: {_format_error(error)}"
            raise PayloadError(f"the payload codec {problem}") from error

    def _decode_with_codec(self, data: bytes) -> str:
        if self._codec is None:
            raise PayloadError("a payload was written through a codec; set PERDURE_CODEC")
        try:
            return str(self._codec.decode(data), "utf-8")
        except Exception as error:
            problem = f"could not decode ({_format_error(error)}); is its key the same?"
            raise PayloadError(f"the payload codec {problem}") from error


def find_blob_references(record: object) -> set[str]:
    """Returns the blob references in an encoded record, or in a list of them."""
    return {value for value, _, _ in list_payload_fields(record) if value.startswith(BLOB_PREFIX)}


def _count_bytes(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())


def _format_error(error: Exception) -> str:
    return truncate_line(f"{type(error).__name__}: {error}").removesuffix(":")


def _load_codec(source: object) -> PayloadCodec:
    """`source` is a codec, a class or function that returns one, or "module:name" for those."""
    from perdure.shared.module_loader import load_module

    codec = source
    try:
        if isinstance(source, str):
            module, _, name = source.rpartition(":")
            if not module:
                raise ValueError("expected the form module:name")
            codec = pkgutil.resolve_name(f"{load_module(module).__name__}:{name}")
        if callable(codec) and (isinstance(codec, type) or not isinstance(codec, PayloadCodec)):
            codec = codec()
    except Exception as error:
        reason = truncate_line(str(error))
        raise SettingsError(f"the codec {source} cannot be loaded: {reason}") from None
    if not isinstance(codec, PayloadCodec):
        raise SettingsError(f"the codec {source} needs encode(bytes) and decode(bytes) methods")
    return codec
