// The filters of the run list: their form, and their names in the URL.

import { getJson } from "./api.js";
import { buildRunListHref } from "./components.js";
import {
  renderField,
  renderInput,
  renderSearchInput,
  renderSelect,
  splitCommaList,
} from "./dialog.js";
import { h, patchChildren } from "./dom.js";

const TEXT_FILTERS = ["id_contains", "id_prefix", "where", "type", "since", "until"];
const ID_MATCH_OPTIONS = [
  ["id_contains", "contains"],
  ["id_prefix", "starts with"],
];

/** Returns the filters that have the same name in the page's URL and in the HTTP API. */
export function readFilters(query) {
  const entries = TEXT_FILTERS.map((name) => [name, query.get(name)?.trim()]);
  return { ...Object.fromEntries(entries), tag: query.getAll("tag") };
}

/** Returns the value for a datetime-local input, or null if `time` is not a valid time. */
function toLocalTime(time) {
  const date = new Date(time);
  if (Number.isNaN(+date)) return null;
  return new Date(date - date.getTimezoneOffset() * 60_000).toISOString().slice(0, 16);
}

function renderTypeSuggestions(signal) {
  const element = h("datalist", { id: "types" });
  const renderOption = (value) => h("option", { value });
  getJson("workflows", {}, signal).then(
    ({ workflows }) => patchChildren(element, Object.keys(workflows).map(renderOption)),
    () => {}, // The suggestions are optional, and the list's own request reports any error.
  );
  return element;
}

/** Submitting navigates to the filtered list, or calls `refresh` if the page already shows it. */
export function createFilterForm(filters, status, refresh, signal) {
  const idInput = renderSearchInput("id", "Part of an id");
  idInput.value = filters.id_contains || filters.id_prefix || "";
  const idMatch = !filters.id_contains && filters.id_prefix ? "id_prefix" : "id_contains";
  const placeholder = 'customer == "c-42" and amount > 1000';
  const whereInput = renderInput("where", { value: filters.where, placeholder });
  const errorElement = h("div.expression-error", { role: "alert" });
  const renderTimeInput = (name) =>
    renderInput(name, { type: "datetime-local", value: toLocalTime(filters[name]) });

  function onsubmit(event) {
    event.preventDefault();
    const values = Object.fromEntries(new FormData(event.target));
    const toUtcTime = (time) => time && new Date(time).toISOString();
    const href = buildRunListHref({
      status,
      [values.idMatch]: values.id.trim(),
      where: values.where.trim(),
      type: values.type.trim(),
      tag: splitCommaList(values.tag),
      since: toUtcTime(values.since),
      until: toUtcTime(values.until),
    });
    if (href === location.hash) refresh();
    else location.hash = href;
  }

  /** `position` counts code points, and a JavaScript string is indexed by UTF-16 code units. */
  function showExpressionError({ message, position }) {
    const characters = [...filters.where];
    const prefix = characters.slice(0, position).join("");
    const [marked = " ", ...suffix] = characters.slice(position);
    patchChildren(
      errorElement,
      h("pre", prefix, h("mark", marked), suffix.join("")),
      h("p.error-message", message),
    );
    whereInput.focus();
    whereInput.setSelectionRange(prefix.length, prefix.length);
  }

  const hasFilter = Object.values(filters).some((value) => value?.length);
  const element = h(
    "form",
    { role: "search", onsubmit },
    h(
      "div.filters",
      renderField("Id", renderSelect("idMatch", ID_MATCH_OPTIONS, idMatch)),
      h("div.field", idInput),
      h("div.expression", renderField("Attributes", whereInput)),
      h("button", "Search"),
      hasFilter && h("a.button.borderless", { href: buildRunListHref({ status }) }, "Clear"),
    ),
    errorElement,
    h(
      "details.more-filters",
      { open: Boolean(filters.type || filters.tag.length || filters.since || filters.until) },
      h("summary", "Type, tags and start time"),
      h(
        "div.filters",
        renderField("Type", renderInput("type", { value: filters.type, list: "types" })),
        renderField("Tags", renderInput("tag", { value: filters.tag.join(", ") })),
        renderField("Started from", renderTimeInput("since")),
        renderField("Started before", renderTimeInput("until")),
      ),
    ),
    renderTypeSuggestions(signal),
  );
  return { element, showExpressionError };
}
