// The card that shows who started, steered or repaired a run.

import { renderCard, renderCollapsibleList, renderTime } from "./components.js";
import { h } from "./dom.js";

const LABELS = {
  start: "started it",
  signal: "sent the signal",
  update: "sent the update",
  pause: "paused it",
  resume: "resumed it",
  retry_now: "ended a retry delay",
  retry: "retried it",
  fork: "forked it",
  cancel: "requested its cancellation",
  terminate: "terminated it",
};

export function renderActionLog({ total, rows }) {
  const items = rows.map((row) =>
    h(
      "li.item-header",
      h("span", h("strong", row.actor), ` ${LABELS[row.action]} `, row.name && h("code", row.name)),
      h("span.muted.align-end", renderTime(row.time_ms)),
    ),
  );
  return total > 0 && renderCard("Actions", renderCollapsibleList(items, total));
}
