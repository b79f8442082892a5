// A list that renders only the visible rows, and fetches them one page at a time.

import { setRefreshError } from "./api.js";
import { renderEmptyState } from "./components.js";
import { h, patchChildren } from "./dom.js";

const PAGE_SIZE = 200;
const MAX_CACHED_PAGES = 20;
const MAX_PENDING_FETCHES = 3;
const MAX_HEIGHT_PX = 8_000_000; // Browsers limit an element's height.

let nextListId = 0;

/**
 * `fetchRows(offset, limit, signal)` resolves to {total, rows}. `renderCells` and `onSelect` take a
 * row. `render` and `refresh` resolve when their fetches end, and the next call retries a failed one.
 */
export function createVirtualList({
  label,
  signal,
  fetchRows,
  renderCells,
  onSelect,
  emptyMessage,
}) {
  const rowHeightPx = matchMedia("(width < 720px)").matches ? 42 : 30;
  const rowIdPrefix = `row-${nextListId++}`;
  const rowContainer = h("div.rows", { role: "presentation" });
  const spacer = h("div", { role: "presentation" }, rowContainer);
  const element = h(
    "div.virtual-list",
    { role: "listbox", tabindex: 0, "aria-label": label },
    spacer,
  );
  element.style.setProperty("--row-height", `${rowHeightPx}px`);
  const cachedPages = new Map(); // page index → {rows, version}
  let pendingFetches = new Set(); // of page indexes
  let rowCount = null;
  let version = 0; // Incremented by `refresh`. Older pages are shown until they are fetched again.
  let controller = new AbortController(); // Aborted and replaced by `reset`.
  let selectedIndex = -1;
  let isSelectionReported = true;

  const getPageIndex = (rowIndex) => Math.floor(rowIndex / PAGE_SIZE);
  const getRow = (index) => cachedPages.get(getPageIndex(index))?.rows[index % PAGE_SIZE];
  // Pixels of content per pixel of scrolling, which exceeds 1 if the height is limited.
  const getScrollRatio = () =>
    rowCount * rowHeightPx > MAX_HEIGHT_PX
      ? (rowCount * rowHeightPx - element.clientHeight) / (MAX_HEIGHT_PX - element.clientHeight)
      : 1;

  async function fetchPage(pageIndex) {
    if (cachedPages.get(pageIndex)?.version === version) return;
    if (pendingFetches.has(pageIndex) || pendingFetches.size >= MAX_PENDING_FETCHES) return;
    const request = {
      version,
      pendingFetches,
      signal: AbortSignal.any([signal, controller.signal]),
    };
    pendingFetches.add(pageIndex);
    try {
      const page = await fetchRows(pageIndex * PAGE_SIZE, PAGE_SIZE, request.signal);
      request.signal.throwIfAborted();
      rowCount = page.total;
      cachedPages.delete(pageIndex);
      cachedPages.set(pageIndex, { rows: page.rows, version: request.version });
      if (cachedPages.size > MAX_CACHED_PAGES) cachedPages.delete(cachedPages.keys().next().value);
      if (pageIndex === getPageIndex(selectedIndex)) isSelectionReported = false;
    } catch (error) {
      return setRefreshError(error);
    } finally {
      request.pendingFetches.delete(pageIndex);
    }
    render();
  }

  function render() {
    if (rowCount === null) {
      patchChildren(rowContainer, renderEmptyState("Loading…"));
      return fetchPage(0);
    }
    spacer.style.height = rowCount ? `${Math.min(rowCount * rowHeightPx, MAX_HEIGHT_PX)}px` : "";
    const topPx = element.scrollTop * getScrollRatio();
    const startIndex = Math.floor(topPx / rowHeightPx);
    const endIndex = Math.min(rowCount, Math.ceil((topPx + element.clientHeight) / rowHeightPx));
    rowContainer.style.top = `${element.scrollTop - (topPx % rowHeightPx)}px`;
    const visibleRows = Array.from({ length: endIndex - startIndex }, (_, offset) =>
      renderRow(startIndex + offset),
    );
    patchChildren(rowContainer, rowCount ? visibleRows : renderEmptyState(emptyMessage));
    const isSelectionVisible = startIndex <= selectedIndex && selectedIndex < endIndex;
    const activeRowId = isSelectionVisible ? `${rowIdPrefix}-${selectedIndex}` : "";
    element.setAttribute("aria-activedescendant", activeRowId);
    if (!isSelectionReported && getRow(selectedIndex)) {
      isSelectionReported = true;
      onSelect(getRow(selectedIndex));
    }
    const edgeIndexes = [startIndex, Math.max(startIndex, endIndex - 1)];
    return Promise.all(edgeIndexes.map((index) => fetchPage(getPageIndex(index))));
  }

  function renderRow(index) {
    const row = getRow(index);
    const attributes = {
      id: `${rowIdPrefix}-${index}`,
      role: "option",
      "aria-selected": String(index === selectedIndex),
      "aria-posinset": index + 1,
      "aria-setsize": rowCount,
      onclick: () => selectRow(index),
    };
    return h("div.row", attributes, row && renderCells(row));
  }

  function selectRow(index) {
    selectedIndex = Math.max(0, Math.min(rowCount - 1, index));
    isSelectionReported = false;
    // The row is fully visible while the content's offset is between these two.
    const maxTopPx = selectedIndex * rowHeightPx;
    const minTopPx = maxTopPx + rowHeightPx - element.clientHeight;
    const topPx = element.scrollTop * getScrollRatio();
    if (topPx > maxTopPx) element.scrollTop = Math.floor(maxTopPx / getScrollRatio());
    else if (topPx < minTopPx) element.scrollTop = Math.ceil(minTopPx / getScrollRatio());
    render();
  }

  element.onscroll = render;
  element.onkeydown = (event) => {
    const visibleCount = Math.floor(element.clientHeight / rowHeightPx);
    const offsets = { ArrowDown: 1, ArrowUp: -1, PageDown: visibleCount, PageUp: -visibleCount };
    const offset = { ...offsets, Home: -rowCount, End: rowCount }[event.key];
    if (!offset) return;
    event.preventDefault();
    selectRow(selectedIndex + offset);
  };
  new ResizeObserver(() => element.isConnected && render()).observe(element);

  return {
    element,
    render,
    /** Fetches the visible rows again, and keeps the selection and the scroll position. */
    refresh() {
      version++;
      return render();
    },
    /** Discards all rows, the selection and the scroll position, as after a change of filter. */
    reset() {
      controller.abort();
      [controller, pendingFetches] = [new AbortController(), new Set()];
      cachedPages.clear();
      [rowCount, selectedIndex, element.scrollTop] = [null, -1, 0];
      rowContainer.style.top = 0;
      render();
    },
  };
}
