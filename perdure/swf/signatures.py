"""Verifies AWS Signature Version 4 by signing the request again with botocore."""

import hmac
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from hashlib import sha256
from typing import Any

from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from perdure.shared.errors import SettingsError
from perdure.swf.faults import Fault

MAX_SKEW_S = 300
# If these were unsigned, a captured signature would be valid for another operation or server.
REQUIRED_HEADERS = {"host", "x-amz-target"}
_AUTHORIZATION = re.compile(
    r"AWS4-HMAC-SHA256 +Credential=(?P<key>[^/]+)/[0-9]{8}/(?P<region>[^/]+)/swf/aws4_request, *"
    r"SignedHeaders=(?P<headers>[^, ]+), *Signature=(?P<signature>[0-9a-f]{64})"
)
_KEY = re.compile(r"([^:/]+):(.+)")


def parse_access_keys(text: str | None) -> dict[str, str]:
    """Parses `ID:SECRET` pairs, separated by commas or whitespace, into secrets by key id."""
    keys: dict[str, str] = {}
    for position, pair in enumerate(re.findall(r"[^,\s\ufeff]+", text or ""), 1):
        if not (match := _KEY.fullmatch(pair)):
            raise SettingsError(f"entry {position} of PERDURE_SWF_KEYS is not ACCESS_KEY_ID:SECRET")
        if keys.setdefault(match[1], match[2]) != match[2]:
            raise SettingsError(f"PERDURE_SWF_KEYS gives two secrets for {match[1]}")
    if text and not keys:
        raise SettingsError("PERDURE_SWF_KEYS is set but holds no ACCESS_KEY_ID:SECRET")
    return keys


class _Signer(SigV4Auth):  # type: ignore[misc]
    def headers_to_sign(self, request: AWSRequest) -> Any:
        return request.headers  # other SDKs sign headers that botocore would omit


def verify_signature(
    keys: Mapping[str, str], target: str, headers: Mapping[str, str], body: bytes, now_ms: int
) -> None:
    """`target` is the path and query of the POST, and header names are lowercase."""
    if "authorization" not in headers:
        raise Fault("MissingAuthenticationTokenException", "The request is not signed")
    auth = _AUTHORIZATION.fullmatch(headers["authorization"])
    signed_names = set(auth["headers"].split(";")) if auth else set()
    if not auth or not REQUIRED_HEADERS <= signed_names <= headers.keys():
        message = "The request needs a version 4 signature for swf, over Host and X-Amz-Target"
        raise Fault("IncompleteSignatureException", message)
    if auth["key"] not in keys:
        raise Fault("UnrecognizedClientException", "The access key id is not one of this server's")
    timestamp = headers.get("x-amz-date", "")
    try:
        signed_at = datetime.strptime(timestamp, "%Y%m%dT%H%M%SZ").replace(tzinfo=UTC)
    except ValueError:
        message = f"X-Amz-Date must be a time such as 20300131T090000Z, but is {timestamp[:100]!r}"
        raise Fault("IncompleteSignatureException", message) from None
    if abs(signed_at.timestamp() - now_ms / 1000) > MAX_SKEW_S:
        message = f"Signature expired: {timestamp} is over {MAX_SKEW_S} s from this server's clock"
        raise Fault("InvalidSignatureException", message)

    signed_headers = {name: headers[name] for name in signed_names}
    request = AWSRequest("POST", f"http://perdure{target}", signed_headers, body)
    request.context["timestamp"] = timestamp
    signer = _Signer(Credentials(auth["key"], keys[auth["key"]]), "swf", auth["region"])
    string_to_sign = signer.string_to_sign(request, signer.canonical_request(request))
    expected_signature = signer.signature(string_to_sign, request)
    # If this header is present, botocore signs its value and does not hash the body.
    digest = signed_headers.get("x-amz-content-sha256")
    body_matches = digest is None or digest == sha256(body).hexdigest()
    if not (hmac.compare_digest(expected_signature, auth["signature"]) and body_matches):
        message = "The signature does not match the request. Check the secret access key."
        raise Fault("InvalidSignatureException", message)
