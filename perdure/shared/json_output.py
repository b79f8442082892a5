"""The JSON text that the command line prints, and that the console shows and downloads."""

import json
import re
from collections.abc import AsyncGenerator, AsyncIterable, Sequence

# Control characters, bidirectional overrides and lone surrogates.
UNSAFE_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def to_json(value: object, indent: int | None = None) -> str:
    import msgspec

    text = json.dumps(value, ensure_ascii=False, indent=indent, default=msgspec.to_builtins)
    return UNSAFE_CHARACTER.sub(
        lambda match: "\n" if match[0] == "\n" else json.dumps(match[0])[1:-1], text
    )


async def iter_json_array(pages: AsyncIterable[Sequence[object]]) -> AsyncGenerator[str]:
    """Yields the text of one array of the items of `pages`, a page at a time and an item a line."""
    is_empty = True
    async for page in pages:
        if page:
            yield ("[\n" if is_empty else ",\n") + ",\n".join(map(to_json, page))
            is_empty = False
    yield "[]\n" if is_empty else "\n]\n"
