"""Checks each request's origin, token, role and body size, and adds security headers."""

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from perdure.console.access import READ_METHODS, is_cross_site, is_loopback_host, is_read_only
from perdure.console.responses import create_error_response
from perdure.console.sessions import Authenticator, Caller
from perdure.console.tokens import Token
from perdure.engine.peer_credentials import is_other_user
from perdure.shared.errors import Unavailable
from perdure.shared.hooks import actor_var

HEALTH_PATH = "/healthz"
LOGIN_PATH = "/api/login"
MAX_LOGIN_BODY_BYTES = 16 * 1024
LOCAL_CALLER = Caller(Token("local", "operator", b""))  # if no token is set

CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
SECURITY_HEADERS = [
    (b"content-security-policy", CONTENT_SECURITY_POLICY.encode()),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"no-referrer"),
    (b"cross-origin-resource-policy", b"same-origin"),
]


class SecurityMiddleware:
    def __init__(self, app: ASGIApp, authenticator: Authenticator | None, max_bytes: int) -> None:
        self._app = app
        self._authenticator = authenticator
        self._max_bytes = max_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Routes match the undecoded path, so that an encoded slash in an id is not a separator.
        path = scope["path"] = scope["raw_path"].decode("latin-1")
        is_api = path.startswith("/api")
        max_bytes = MAX_LOGIN_BODY_BYTES if path == LOGIN_PATH else self._max_bytes
        received_bytes = 0

        async def receive_within_limit() -> Message:
            nonlocal received_bytes
            message = await receive()
            received_bytes += len(message.get("body", b""))
            if received_bytes > max_bytes:
                raise HTTPException(413, f"the body must be at most {max_bytes:,} bytes")
            return message

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                cache_control = b"cache-control", b"no-store" if is_api else b"no-cache"
                message["headers"] = [*message["headers"], *SECURITY_HEADERS, cache_control]
            await send(message)

        app = await self._check_request(scope, is_api, max_bytes) or self._app
        await app(scope, receive_within_limit, send_with_headers)

    async def _check_request(self, scope: Scope, is_api: bool, max_bytes: int) -> Response | None:
        """Returns the error response if the request is rejected."""
        path, headers = scope["path"], Headers(scope=scope)
        if path == HEALTH_PATH:
            return None
        if self._authenticator is None and not is_loopback_host(host := headers.get("host", "")):
            message = f"without PERDURE_TOKEN, Host must be a loopback address, got {host!r}"
            return create_error_response(403, message)
        if not is_api and scope["method"] in READ_METHODS:
            return None  # The static files hold no data, and other sites may link to them.
        if self._authenticator is None and is_other_user(scope["client"], scope["server"]):
            return create_error_response(403, "requests from another user need PERDURE_TOKEN")
        if is_cross_site(headers):
            return create_error_response(403, "cross-site requests are not allowed")
        if path != LOGIN_PATH and (response := await self._authorize(scope, headers)):
            return response
        length = int(headers.get("content-length", 0))
        if length > max_bytes:
            message = f"Content-Length must be at most {max_bytes:,}, got {length:,}"
            return create_error_response(413, message)
        media_type = headers.get("content-type", "").partition(";")[0].strip().lower()
        if length and media_type != "application/json":
            message = f"Content-Type must be application/json, got {media_type!r}"
            return create_error_response(415, message)
        return None

    async def _authorize(self, scope: Scope, headers: Headers) -> Response | None:
        """Sets `request.auth` and the actor, or else returns the error response."""
        caller: Caller | None = LOCAL_CALLER
        try:
            if self._authenticator is not None:
                caller = await self._authenticator.authenticate(headers.get("authorization", ""))
        except Unavailable as error:
            return create_error_response(503, str(error), type(error).__name__)
        if caller is None:
            return create_error_response(401, "send the token as `Authorization: Bearer TOKEN`")
        name, role = caller.token.name, caller.token.role
        if role != "operator" and not is_read_only(scope["method"], scope["path"]):
            message = f"this request needs the role operator, but the token {name!r} has {role}"
            return create_error_response(403, message)
        scope["auth"] = caller
        actor_var.set(name)
        return None
