"""Authenticates a bearer credential, which is a token's secret or a session."""

import hmac
import secrets
import time
from typing import NamedTuple

from perdure.console.tokens import Token
from perdure.shared.store import Store

SESSION_TTL_S = 7 * 24 * 3_600
MAX_SESSIONS_PER_TOKEN = 100


class Caller(NamedTuple):
    token: Token
    session_id: str | None = None  # None if the request had the token's own secret


class Authenticator:
    """A session is its id, signed with its token, and is valid while the store lists that id.

    So every server instance sees a logout, and the store alone cannot yield a credential.
    Browsers send a session as a bearer credential, since a cookie would go to every port of a host.
    """

    def __init__(self, store: Store, tokens: list[Token]) -> None:
        self._store = store
        self._tokens = tokens

    def find_token(self, secret: bytes) -> Token | None:
        matches = [token for token in self._tokens if hmac.compare_digest(secret, token.secret)]
        return matches[0] if matches else None

    async def authenticate(self, authorization_header: str) -> Caller | None:
        scheme, _, text = authorization_header.partition(" ")
        if scheme.lower() != "bearer":
            return None
        credential = text.strip().encode("latin-1")
        if token := self.find_token(credential):
            return Caller(token)
        session_id = text.strip().partition(".")[0]
        for token in self._tokens:
            if hmac.compare_digest(credential, _sign_session(token, session_id).encode()):
                caller = Caller(token, session_id)
                return caller if await self.is_logged_in(caller) else None
        return None

    async def is_logged_in(self, caller: Caller) -> bool:
        expiries = await self._store.catalog(_build_key(caller.token))
        return time.time() < float(expiries.get(caller.session_id or "", 0))

    async def create_session(self, token: Token) -> str:
        """Also deletes the token's oldest sessions, if it has `MAX_SESSIONS_PER_TOKEN`."""
        key, session_id = _build_key(token), secrets.token_hex(16)
        expiries = await self._store.catalog(key)
        newest_ids = sorted(expiries, key=lambda id: float(expiries[id]), reverse=True)
        for old_id in newest_ids[MAX_SESSIONS_PER_TOKEN - 1 :]:
            await self._store.swap(key, old_id, expiries[old_id], None)
        await self._store.swap(key, session_id, None, b"%f" % (time.time() + SESSION_TTL_S))
        return _sign_session(token, session_id)

    async def delete_session(self, caller: Caller) -> None:
        key, session_id = _build_key(caller.token), caller.session_id or ""
        if expiry := (await self._store.catalog(key)).get(session_id):
            await self._store.swap(key, session_id, expiry, None)


def _build_key(token: Token) -> str:
    """The catalog table maps a session id to its expiry time."""
    return f"console:sessions:{token.name}"


def _sign_session(token: Token, session_id: str) -> str:
    message = f"perdure session {token.name}:{token.role}:{session_id}"
    return f"{session_id}.{hmac.digest(token.secret, message.encode(), 'sha256').hex()}"
