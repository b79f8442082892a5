"""AWS's JSON 1.0 protocol, as an ASGI application."""

import asyncio
import logging
import re
from collections.abc import Awaitable, Callable, Mapping
from hashlib import blake2b
from typing import Any

import msgspec

from perdure.engine.peer_credentials import is_other_user
from perdure.shared.errors import OutcomeUnknown, PayloadError, Unavailable
from perdure.shared.runtime import Runtime
from perdure.shared.store import StoreError
from perdure.swf.faults import Fault, ValidationFault
from perdure.swf.model import SERVICE, Call, Json, Operation, validate_request
from perdure.swf.signatures import verify_signature

logger = logging.getLogger("perdure")

type Receive = Callable[[], Awaitable[Mapping[str, Any]]]
type Send = Callable[[Json], Awaitable[None]]

MAX_BODY_BYTES = 1024 * 1024
BODY_TIMEOUT_S = 60
DEFAULT_REGION = "us-east-1"
_CREDENTIAL_SCOPE = re.compile(r"/([a-z0-9-]{1,64})/swf/aws4_request")


class ClientDisconnected(Exception):
    pass


class Application:
    def __init__(
        self, operations: dict[str, Operation], access_keys: Mapping[str, str], runtime: Runtime
    ) -> None:
        self._operations = operations
        self._shapes = {name: SERVICE.operation_model(name).input_shape for name in operations}
        self._access_keys = access_keys
        self._runtime = runtime

    async def __call__(self, scope: Json, receive: Receive, send: Send) -> None:
        try:
            status, response = 200, await self._handle_request(scope, receive)
        except ClientDisconnected:
            return
        except Exception as error:
            fault = _convert_to_fault(error)
            status, response = fault.status, fault.body
        body = msgspec.json.encode(response)
        headers = [
            (b"content-type", b"application/x-amz-json-1.0"),
            (b"content-length", b"%d" % len(body)),
            # Processes that fork after a call, as simpleflow's pollers do, would share an open
            # connection and read each other's responses.
            (b"connection", b"close"),
            (b"x-amzn-requestid", self._runtime.generate_id().encode()),
        ]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    async def _handle_request(self, scope: Json, receive: Receive) -> Json:
        if scope["method"] != "POST":
            raise Fault("UnknownOperationException", "This is an SWF endpoint; it takes only POST")
        headers = {key.decode("latin-1"): text.decode("latin-1") for key, text in scope["headers"]}
        body = await _read_body(receive)
        if self._access_keys:
            target = (b"%b?%b" % (scope["raw_path"], scope["query_string"])).decode("latin-1")
            verify_signature(self._access_keys, target, headers, body, self._runtime.now_ms())
        elif "origin" in headers:  # otherwise any page that the user visits could call this port
            raise Fault("AccessDeniedException", "Requests from web pages need access keys")
        elif is_other_user(scope["client"], scope["server"]):
            raise Fault("AccessDeniedException", "Requests from another user need access keys")
        name = headers.get("x-amz-target", "").rpartition(".")[2]
        if name not in self._operations:
            raise Fault("UnknownOperationException", f"SWF has no operation {name[:100]!r}")
        try:
            parameters = msgspec.json.decode(body or b"{}")
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise Fault("SerializationException", f"The body is not JSON: {error}") from None
        call = Call(validate_request(parameters, self._shapes[name]))
        scope_match = _CREDENTIAL_SCOPE.search(headers.get("authorization", ""))
        call.region = scope_match[1] if scope_match else DEFAULT_REGION
        # An SDK reuses this id in a retry, so a call whose response was lost takes effect once.
        invocation_id = headers.get("amz-sdk-invocation-id") or self._runtime.generate_id()
        call.id = blake2b(f"{invocation_id} {name} ".encode() + body, digest_size=12).hexdigest()
        if name.startswith("PollFor"):
            return await _cancel_on_disconnect(self._operations[name](call), receive)
        return await self._operations[name](call)


async def _read_body(receive: Receive) -> bytes:
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S):
            while (message := await receive())["type"] == "http.request":
                body += message.get("body", b"")
                if len(body) > MAX_BODY_BYTES:
                    raise ValidationFault(f"A request can have at most {MAX_BODY_BYTES:,} bytes")
                if not message.get("more_body"):
                    return bytes(body)
    except TimeoutError:
        raise Fault("RequestTimeoutException", "The request's body did not arrive", 408) from None
    raise ClientDisconnected


async def _cancel_on_disconnect(response: Awaitable[Json], receive: Receive) -> Json:
    async def wait_for_disconnect() -> None:
        await receive()  # the body has been read, so only a disconnection can follow
        cancel_scope.reschedule(0)

    try:
        async with asyncio.timeout(None) as cancel_scope:
            disconnect_task = asyncio.create_task(wait_for_disconnect())
            try:
                return await response
            finally:
                disconnect_task.cancel()
    except TimeoutError:
        if cancel_scope.expired():
            raise ClientDisconnected from None
        raise


def _convert_to_fault(error: Exception) -> Fault:
    match error:
        case Fault():
            return error
        case PayloadError():
            return ValidationFault(str(error))
        case OutcomeUnknown():  # unlike ServiceUnavailable, this does not say that nothing was done
            logger.warning("an SWF call failed: %s", error)
            return Fault("InternalFailure", str(error), 500)
        case Unavailable() | StoreError():
            logger.warning("an SWF call failed: %s", error)
            return Fault("ServiceUnavailable", str(error), 503)  # SDKs retry a 5xx status
    logger.error("an SWF call failed", exc_info=error)
    return Fault("InternalFailure", "The endpoint failed; its log says why", 500)
