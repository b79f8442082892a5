// The timeline view: one bar per span, gray while it is queued and solid while it runs.

import { renderButton } from "./components.js";
import { renderCheckbox, renderSearchInput } from "./dialog.js";
import { debounce, h, patchChildren } from "./dom.js";
import { formatDuration, formatIdentifier } from "./format.js";
import { computeSpanStatus } from "./span_status.js";
import { createVirtualList } from "./virtual_list.js";

const TICK_FRACTIONS = [0, 0.25, 0.5, 0.75];
const UNLABELED_SPAN_KINDS = ["activity", "timer", "run"];
// A phase's name is also its CSS class.
const LEGEND = [
  ["queued", "queued"],
  ["earlier-attempts", "earlier attempts"],
  ["last-attempt", "running"],
];

export function createTimelineView(api, inspector) {
  let run;
  let zoomRange = null;
  let selectedSpan = null;
  let hasOpenChildren = false; // Their statuses change without any new event in this run.
  const searchInput = renderSearchInput("search", "Find by name");
  const filterCheckbox = renderCheckbox("troubled", "Only failed, retried or open");
  const axisTicks = h("div.axis-ticks");
  const zoomControls = h("span.zoom-controls");
  const getVisibleRange = () =>
    zoomRange ?? [+new Date(run.started), +new Date(run.closed ?? Date.now())];

  const list = createVirtualList({
    label: "Timeline",
    signal: api.signal,
    emptyMessage: "No activities, timers or children to show.",
    async fetchRows(offset, limit, signal) {
      const filters = { search: searchInput.value, troubled: filterCheckbox.control.checked };
      const page = await api.get("/timeline", { offset, limit, ...filters }, signal);
      hasOpenChildren ||= page.rows.some(({ kind, state }) => kind === "child" && state === "open");
      return page;
    },
    renderCells,
    onSelect(span) {
      selectedSpan = span;
      inspector.showSpan(span, run);
      renderAxis();
    },
  });
  searchInput.oninput = debounce(list.reset);
  filterCheckbox.onchange = list.reset;

  function renderCells(span) {
    const { state, attempts, phases, endMs, isInstant } = computeSpanStatus(span, run);
    const [minMs, maxMs] = getVisibleRange();
    const toPercent = (durationMs) => `${(100 * durationMs) / Math.max(1, maxMs - minMs)}%`;
    const bars = phases
      .filter(
        ([phase, fromMs, toMs]) => toMs > fromMs || (phase === "last-attempt" && span.closed_ms),
      )
      .map(([phase, fromMs, toMs]) =>
        h(`i.${isInstant ? "instant" : phase}`, {
          style: { left: toPercent(fromMs - minMs), width: toPercent(toMs - fromMs) },
        }),
      );
    return [
      h(
        "span.row-label",
        { "data-state": state, title: `${span.name}: ${formatIdentifier(state)}` },
        h("span.status-dot", { role: "img", "aria-label": formatIdentifier(state) }),
        h("span.truncate", span.workflow_id ?? span.name),
        !UNLABELED_SPAN_KINDS.includes(span.kind) && h("small.hide-on-mobile", span.kind),
        attempts > 1 && h("small.attempts", { title: `${attempts} attempts` }, `×${attempts}`),
      ),
      h("span.span-track", { "data-state": state, "data-kind": span.kind }, bars),
      h("span.numeric", !isInstant && formatDuration(endMs - span.opened_ms)),
    ];
  }

  function setZoomRange(range) {
    zoomRange = range;
    renderAxis();
    list.render();
  }

  function renderZoomButton(minMs) {
    if (zoomRange) return renderButton("Zoom out", () => setZoomRange(null), "borderless");
    if (!selectedSpan) return null;
    const { endMs } = computeSpanStatus(selectedSpan, run);
    const marginMs = Math.max(5, (endMs - selectedSpan.opened_ms) / 4);
    const range = [Math.max(minMs, selectedSpan.opened_ms - marginMs), endMs + marginMs];
    return renderButton("Zoom in", () => setZoomRange(range), "borderless");
  }

  function renderAxis() {
    const [minMs, maxMs] = getVisibleRange();
    const offsetMs = minMs - new Date(run.started);
    const renderTick = (fraction) =>
      h("span", formatDuration(offsetMs + fraction * (maxMs - minMs)));
    patchChildren(axisTicks, TICK_FRACTIONS.map(renderTick));
    patchChildren(zoomControls, renderZoomButton(minMs));
  }

  const legendItems = LEGEND.map(([phase, text]) => h("span", h(`i.${phase}`), text));
  const legend = h("span.legend", { "aria-hidden": "true" }, legendItems);
  return {
    element: h(
      "div.timeline",
      h("div.toolbar", searchInput, filterCheckbox, zoomControls, legend),
      h("div.row.axis", { "aria-hidden": "true" }, h("span"), axisTicks, h("span")),
      list.element,
    ),
    update(latestRun, hasNewEvents) {
      run = latestRun;
      renderAxis();
      if (hasNewEvents || hasOpenChildren) {
        hasOpenChildren = false;
        return list.refresh();
      }
      if (selectedSpan && !run.closed) inspector.showSpan(selectedSpan, run);
      return list.render();
    },
  };
}
