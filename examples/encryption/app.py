"""Payloads that the store, the broker and the coordinator cannot read. Needs `cryptography`.

export PAYLOAD_KEYS=$(python -c "import secrets; print(secrets.token_hex(32))")
export PERDURE_CODEC=examples/encryption/app.py:from_environment
perdure run examples/encryption/app.py:pay "4111 1111 1111 1111"
"""

import os
from collections.abc import Sequence
from hashlib import sha256

from cryptography.hazmat.primitives.ciphers.aead import AESGCMSIV

from perdure import activity, workflow

KEY_ID_BYTES = 8
NONCE_BYTES = 12


class Encryption:
    """Encrypts with the first key and decrypts with any, so that keys can be rotated."""

    def __init__(self, keys: Sequence[bytes]) -> None:
        self._ciphers = {sha256(key).digest()[:KEY_ID_BYTES]: AESGCMSIV(key) for key in keys}

    def encode(self, data: bytes) -> bytes:
        key_id, cipher = next(iter(self._ciphers.items()))
        nonce = os.urandom(NONCE_BYTES)
        return key_id + nonce + cipher.encrypt(nonce, data, None)

    def decode(self, data: bytes) -> bytes:
        key_id, body = data[:KEY_ID_BYTES], data[KEY_ID_BYTES:]
        if key_id not in self._ciphers:
            raise LookupError(f"key {key_id.hex()} is not among the keys of this codec")
        return self._ciphers[key_id].decrypt(body[:NONCE_BYTES], body[NONCE_BYTES:], None)


def from_environment() -> Encryption:
    keys = os.environ.get("PAYLOAD_KEYS")
    if not keys:
        raise LookupError("set PAYLOAD_KEYS to 32-byte keys in hex, separated by commas")
    return Encryption([bytes.fromhex(key) for key in keys.split(",")])


@activity.define
async def charge(card: str) -> str:
    return f"charged the card ending in {card[-4:]}"


@workflow.define
async def pay(card: str) -> str:
    return await charge(card)
