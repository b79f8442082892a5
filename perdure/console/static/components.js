// Small components that several pages use.

import { buildQueryString } from "./api.js";
import { h } from "./dom.js";
import { formatIdentifier, formatNumber, formatRelativeTime, formatTime } from "./format.js";

const MAX_EXPANDED_ITEMS = 5;
const MAX_JSON_LENGTH = 20_000;
const TOAST_DURATION_MS = 5000;

export const GRAPH_TYPE = "perdure.graph";

export const renderTime = (time) =>
  h(
    "time",
    { datetime: new Date(time).toISOString(), title: formatTime(time) },
    formatRelativeTime(time),
  );

export const renderBadge = (state, text = formatIdentifier(state)) =>
  h("span.badge", { "data-state": state }, text);

export const buildRunHref = (workflowId, runId) =>
  `#/runs/${encodeURIComponent(workflowId)}${buildQueryString({ run: runId })}`;
export const buildRunListHref = (filters) => `#/runs${buildQueryString(filters)}`;

export const renderRunLink = (workflowId, runId, text = workflowId) =>
  h("a", { href: buildRunHref(workflowId, runId) }, text);
export const renderTagLinks = (tags) =>
  tags.map((tag) => h("a.tag", { href: buildRunListHref({ tag }) }, tag));

export const renderButton = (text, onclick, className) =>
  h("button", { type: "button", class: className, onclick }, text);

/** A button that a viewer does not see. It ignores the second click of a double click. */
export function renderOperatorButton(text, onclick, className) {
  const button = renderButton(text, (event) => event.detail > 1 || onclick(), className);
  button.classList.add("operator-only");
  return button;
}

/** A button that calls `action` without confirmation, shows a toast, and calls `onSettled`. */
export function renderActionButton(text, action, successMessage, onSettled, className) {
  const onclick = () =>
    action()
      .then(
        () => showToast(successMessage),
        (error) => showToast(error.message),
      )
      .then(onSettled);
  return renderOperatorButton(text, onclick, className);
}

export const renderCard = (title, ...content) => h("section.card", h("h2", title), content);
export const renderEmptyState = (text) => h("p.empty", text);

export const renderErrorCard = (title, ...content) =>
  h("section.card.error-card", h("h2", title), content);

/** Collapses all but the first items. `totalCount` includes those that the server omitted. */
export function renderCollapsibleList(items, totalCount = items.length) {
  const collapsedItems = items.slice(MAX_EXPANDED_ITEMS);
  const suffix =
    totalCount > items.length ? ` (the first ${formatNumber(collapsedItems.length)} here)` : "";
  const summary = `${formatNumber(totalCount - MAX_EXPANDED_ITEMS)} more${suffix}`;
  return [
    h("ul.item-list", items.slice(0, MAX_EXPANDED_ITEMS)),
    collapsedItems.length > 0 &&
      h("details", h("summary", summary), h("ul.item-list", collapsedItems)),
  ];
}

/** Each entry is [label, value]. Entries without a value are omitted. */
export const renderProperties = (entries) =>
  h(
    "dl.properties",
    entries.map(([label, value]) => value && h("div", h("dt", label), h("dd", value))),
  );

/** Each column is [title, renderCell(row), className]. */
export function renderTable(label, columns, rows, getKey) {
  const headerCells = columns.map(([title, , className]) =>
    h("th", { scope: "col", class: className }, title),
  );
  const renderCells = (row) =>
    columns.map(([title, renderCell, className]) =>
      h("td", { class: className, "data-label": title }, renderCell(row)),
    );
  const bodyRows = rows.map((row) => h("tr", { "data-key": getKey?.(row) }, renderCells(row)));
  return h(
    "div.table",
    h("table", { "aria-label": label }, h("thead", h("tr", headerCells)), h("tbody", bodyRows)),
  );
}

export function downloadJson(fileName, chunks) {
  const href = URL.createObjectURL(new Blob(chunks, { type: "application/json" }));
  h("a", { href, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

export function renderJson(value) {
  const indentedText = JSON.stringify(value, null, 2);
  return renderJsonText(indentedText.length < 40 ? JSON.stringify(value) : indentedText);
}

function renderJsonText(text) {
  // The pattern is a capturing group, so the string literals are at the odd indexes.
  const tokens = text.slice(0, MAX_JSON_LENGTH).split(/("(?:[^"\\]|\\.)*":?)/);
  const highlightedTokens = tokens.map((token, index) =>
    index % 2 ? h(token.endsWith(":") ? "span.key" : "span.string", token) : token,
  );
  const downloadText = () => downloadJson("value.json", [text]);
  return [
    h("pre", { tabindex: 0 }, highlightedTokens),
    text.length > MAX_JSON_LENGTH &&
      renderButton(`Download all ${formatNumber(text.length)} characters`, downloadText),
  ];
}

/** The stored text has the digits and the type tags that the decoded value lacks, if any. */
export function renderPayload(event, fieldName) {
  const storedText = event[`${fieldName}_text`];
  return [
    renderJson(event[fieldName]),
    storedText && h("details", h("summary", "Stored text"), renderJsonText(storedText)),
  ];
}

export function renderFailure(failure, isTracebackOpen = true) {
  const causes = [failure.cause, ...(failure.members ?? [])].filter(Boolean);
  const hasDetails =
    failure.details && Object.values(failure.details).some((value) => value != null);
  return h(
    "div.failure",
    h("p", h("strong", failure.type), failure.message && `: ${failure.message}`),
    failure.traceback &&
      h(
        "details",
        { open: isTracebackOpen },
        h("summary", "Traceback"),
        h("pre", { tabindex: 0 }, failure.traceback),
      ),
    hasDetails && h("details", h("summary", "Details"), renderJson(failure.details)),
    causes.map((cause) =>
      h("div.cause", h("span.muted", "Caused by"), renderFailure(cause, false)),
    ),
  );
}

let toastTimer;

export function showToast(text) {
  const element = document.getElementById("toast");
  element.textContent = text;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (element.textContent = ""), TOAST_DURATION_MS);
}
