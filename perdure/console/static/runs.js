// The page that lists runs.

import { createRunApi } from "./api.js";
import { renderAttributeLinks } from "./attributes.js";
import { openBulkRepairDialog } from "./bulk_repair.js";
import {
  buildRunListHref,
  renderBadge,
  renderButton,
  renderEmptyState,
  renderOperatorButton,
  renderRunLink,
  renderTable,
  renderTagLinks,
  renderTime,
} from "./components.js";
import { h, patchChildren } from "./dom.js";
import {
  formatCount,
  formatIdentifier,
  formatNumber,
  formatRunDuration,
  formatTime,
} from "./format.js";
import { createFilterForm, readFilters } from "./run_filters.js";
import { startSearch } from "./run_search.js";
import { openStartDialog } from "./start_dialog.js";

const MAX_LISTED_ATTRIBUTES = 4;
// "" is the tab of all runs. "retrying" is not a status, but a query parameter of its own.
const STATUS_TABS = [
  "",
  "running",
  "stuck",
  "retrying",
  "paused",
  "failed",
  "completed",
  "cancelled",
  "terminated",
  "timed_out",
];

export function renderRunsPage(query, signal) {
  const [statusTab, cursor] = [query.get("status") ?? "", query.get("cursor")];
  const filters = readFilters(query);
  const isRetrying = statusTab === "retrying";
  const apiFilters = { ...filters, status: statusTab && !isRetrying ? [statusTab] : [] };
  const buildHref = (overrides) =>
    buildRunListHref({ ...filters, status: statusTab, ...overrides });
  const exactMatchElement = h("p.notice", { hidden: true });
  const listContainer = h("div", renderEmptyState("Loading…"));

  const refresh = startSearch({ ...apiFilters, retrying: isRetrying }, cursor, signal, render);
  const filterForm = createFilterForm(filters, statusTab, refresh, signal);

  function render({ page, count, isLive, error }) {
    if (error) {
      patchChildren(listContainer);
      return filterForm.showExpressionError(error);
    }
    const emptyMessage =
      query.size > 0 ? "No runs match." : "No runs yet. Start one, and it appears here.";
    const hasOlderPage = page.cursor && !page.isScanning;
    patchChildren(
      listContainer,
      h(
        "p.list-summary",
        page.isScanning ? renderScanProgress(page) : count > 0 && formatCount(count, "run"),
        !isLive && renderButton("Search again", refresh, "borderless"),
      ),
      page.runs.length ? renderRunsTable(page) : !page.isScanning && renderEmptyState(emptyMessage),
      h(
        "nav.pager",
        { "aria-label": "Paging" },
        cursor && h("a.button", { href: buildHref() }, "Newest"),
        hasOlderPage && h("a.button", { href: buildHref({ cursor: page.cursor }) }, "Older"),
      ),
    );
  }

  // A whole id needs no scan, and leads to its run whatever the other filters are.
  const idText = filters.id_contains || filters.id_prefix;
  if (idText) {
    createRunApi(idText, null, signal)
      .get("", { limit: 1 })
      .then(
        (run) => {
          const link = renderRunLink(run.id, null, `Open ${run.id}`);
          patchChildren(exactMatchElement, "A workflow has exactly this id. ", link);
          exactMatchElement.hidden = false;
        },
        () => {}, // There is usually no such run, and the list's own request reports any other error.
      );
  }

  const renderTab = (tab) =>
    h(
      "a",
      { href: buildHref({ status: tab }), "aria-current": tab === statusTab && "true" },
      formatIdentifier(tab) || "all",
    );
  const repairButton = renderOperatorButton("Repair these…", () =>
    openBulkRepairDialog(apiFilters, statusTab, refresh),
  );
  const startButton = renderOperatorButton("Start a workflow", openStartDialog, "primary");
  return h(
    "div",
    h("div.heading", h("h1", "Runs"), h("div.buttons", repairButton, startButton)),
    h("nav.tabs", { "aria-label": "Status" }, STATUS_TABS.map(renderTab)),
    filterForm.element,
    exactMatchElement,
    listContainer,
  );
}

const renderScanProgress = ({ scannedCount, scannedTo }) => [
  h("progress", { "aria-label": "Scanning" }),
  `Scanned ${formatCount(scannedCount, "run")}, back to ${formatTime(scannedTo)}`,
];

function renderRunsTable({ runs, trouble: retryStatuses }) {
  const renderStatus = (run) => {
    const isRetrying = run.status === "running" && retryStatuses[run.run_id]?.retrying;
    return renderBadge(isRetrying ? "retrying" : run.status);
  };
  const renderId = (run) => [
    renderRunLink(run.id, run.closed && run.run_id),
    " ",
    renderTagLinks(run.tags),
    renderAttributeLinks(run.attributes, MAX_LISTED_ATTRIBUTES),
    retryStatuses[run.run_id] && h("small.retry-summary", retryStatuses[run.run_id].summary),
  ];
  const renderType = ({ type }) => h("a.inherit-color", { href: buildRunListHref({ type }) }, type);
  const columns = [
    ["Status", renderStatus, "narrow-column"],
    ["Id", renderId, "wide-column"],
    ["Type", renderType],
    ["Started", (run) => renderTime(run.started), "numeric"],
    ["Duration", formatRunDuration, "numeric"],
    ["Events", (run) => formatNumber(run.event_count), "numeric"],
  ];
  return renderTable("Runs", columns, runs, (run) => run.run_id);
}
