"""The tokens that the console accepts, each with a name and a role."""

import re
from dataclasses import dataclass, field
from typing import Literal

from perdure.shared.errors import SettingsError

type Role = Literal["viewer", "operator"]

SHARED_TOKEN_NAME = "operator"  # of PERDURE_TOKEN
_ENTRY = re.compile(r"([\w.@+-]{1,100}):(viewer|operator):(.+)")


@dataclass(frozen=True, slots=True)
class Token:
    name: str
    role: Role
    secret: bytes = field(repr=False)


def parse_tokens(shared_secret: str | None, entries: str | None) -> list[Token]:
    """Parses PERDURE_TOKEN and PERDURE_TOKENS. No error quotes an entry, which has a secret."""
    tokens = [Token(SHARED_TOKEN_NAME, "operator", shared_secret.encode())] if shared_secret else []
    entry_list = re.findall(r"[^,\s\ufeff]+", entries or "")
    if entries and not entry_list:
        raise SettingsError("PERDURE_TOKENS is set but holds no NAME:ROLE:SECRET")
    for position, entry in enumerate(entry_list, 1):
        label = f"entry {position} of PERDURE_TOKENS"
        if not (match := _ENTRY.fullmatch(entry)):
            raise SettingsError(
                f"{label} is not NAME:viewer:SECRET or NAME:operator:SECRET; "
                "NAME has up to 100 letters, digits and characters of ._@+-"
            )
        token = Token(match[1], "viewer" if match[2] == "viewer" else "operator", match[3].encode())
        for other in tokens:
            if other.secret == token.secret:
                raise SettingsError(f"{label} has the same secret as the token {other.name!r}")
        tokens.append(token)
    return tokens
