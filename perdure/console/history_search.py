"""Searches the whole decoded payloads and failures of one run's history."""

import asyncio
import json
import re

from perdure.shared.payloads.payload_fields import list_payload_fields
from perdure.shared.protocol.state import Run
from perdure.starter.rpc.session import Session

EXCERPT_PREFIX_LENGTH = 20
EXCERPT_LENGTH = 120


class HistorySearch:
    """Reads each event once, so a later or a repeated request continues the scan."""

    def __init__(self, text: str) -> None:
        # A payload is compact JSON, so `text` may be escaped in it, or lack the space after a key.
        variants = {text, json.dumps(text, ensure_ascii=False)[1:-1], text.replace('": ', '":')}
        self._pattern = re.compile("|".join(map(re.escape, variants)), re.IGNORECASE)
        self._excerpts: dict[int, str] = {}
        self._last_event_id = 0
        self._lock = asyncio.Lock()

    async def find_excerpts(self, session: Session, run: Run) -> dict[int, str]:
        """Returns the text around the first match in each event, by event id."""
        async with self._lock:
            async for page in session.iter_decoded_pages(run, self._last_event_id + 1):
                for event in page:
                    if excerpt := self._find_excerpt(event):
                        self._excerpts[event.id] = excerpt
                    self._last_event_id = event.id
                await asyncio.sleep(0)  # Under `perdure dev`, the engine shares this event loop.
        return self._excerpts

    def _find_excerpt(self, event: object) -> str | None:
        for field in list_payload_fields(event):
            if match := self._pattern.search(field.value):
                start = max(0, match.start() - EXCERPT_PREFIX_LENGTH)
                return ("…" if start else "") + field.value[start : start + EXCERPT_LENGTH]
        return None
