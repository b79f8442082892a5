// The history view: one row per event.

import { downloadJson, renderButton, showToast } from "./components.js";
import { renderCheckbox, renderSearchInput } from "./dialog.js";
import { debounce, h } from "./dom.js";
import { formatDuration, formatTime } from "./format.js";
import { createVirtualList } from "./virtual_list.js";

/** Returns the state whose color marks events of this type. */
function getDisplayState(eventType) {
  if (eventType.startsWith("DecisionTask")) return "waiting";
  if (/Failed|TimedOut|Terminated/.test(eventType)) return "failed";
  return /Completed|Fired/.test(eventType) ? "completed" : "running";
}

export function createHistoryView(api, inspector) {
  let run;
  const searchInput = renderSearchInput("search", "Find text or an event id");
  const decisionsCheckbox = renderCheckbox("decisions", "Decision tasks");
  const list = createVirtualList({
    label: "History",
    emptyMessage: "No events match.",
    signal: api.signal,
    fetchRows(offset, limit, signal) {
      const filters = { search: searchInput.value, decisions: decisionsCheckbox.control.checked };
      return api.get("/outline", { offset, limit, ...filters }, signal);
    },
    renderCells: (row) => [
      h("span.numeric", row.id),
      h(
        "span.row-label",
        { "data-state": getDisplayState(row.type) },
        h("span.status-dot"),
        h("span.truncate", row.type),
      ),
      h("span.truncate.event-preview", row.name, " ", h("code.muted", row.preview)),
      h(
        "span.numeric",
        { title: formatTime(row.time_ms) },
        `+${formatDuration(row.time_ms - new Date(run.started))}`,
      ),
    ],
    onSelect: (row) => inspector.showEvent(row.id, run),
  });
  searchInput.oninput = debounce(list.reset);
  decisionsCheckbox.onchange = list.reset;

  async function downloadHistory() {
    downloadButton.disabled = true;
    try {
      downloadJson(`${run.id}.json`, [await (await api.open("/export")).blob()]);
    } catch (error) {
      showToast(`The download failed: ${error.message}`);
    }
    downloadButton.disabled = false;
  }

  const downloadButton = renderButton("Download", downloadHistory, "borderless align-end");
  return {
    element: h(
      "div.history",
      h("div.toolbar", searchInput, decisionsCheckbox, downloadButton),
      list.element,
    ),
    update(latestRun, hasNewEvents) {
      run = latestRun;
      return hasNewEvents ? list.refresh() : list.render();
    },
  };
}
