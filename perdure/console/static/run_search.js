// Keeps one page of matching runs, and the count of all matches, up to date.

import { getJson, startPolling } from "./api.js";

const PAGE_SIZE = 50;
const MAX_LIVE_COUNT_MS = 1000;

const createPage = (cursor) => ({ runs: [], trouble: {}, cursor, scannedCount: 0, partCount: 0 });

/**
 * Calls `onChange({page, count, isLive, error})` after each response, and returns a function that
 * searches again. Polling does not repeat a long scan or a slow count, and `isLive` is then false.
 */
export function startSearch(filters, cursor, signal, onChange) {
  let page;
  let count = null;
  let isPageLive = true;
  let isCountLive = true;
  let isCounting = false;
  const reportChange = () => onChange({ page, count, isLive: isPageLive && isCountLive });

  /** A scan returns a page in parts. After a failed request, the next call continues it. */
  async function loadPage() {
    const nextPage = page?.isScanning ? page : createPage(cursor);
    do {
      const range = { cursor: nextPage.cursor, limit: PAGE_SIZE - nextPage.runs.length };
      const part = await getJson("runs", { ...filters, ...range }, signal);
      nextPage.runs.push(...part.runs);
      Object.assign(nextPage.trouble, part.trouble);
      nextPage.scannedCount += part.scanned_count;
      nextPage.partCount += 1;
      [nextPage.cursor, nextPage.scannedTo] = [part.cursor, part.scanned_to];
      nextPage.isScanning = part.cursor !== null && nextPage.runs.length < PAGE_SIZE;
      page = nextPage;
      isPageLive = page.isScanning || page.partCount === 1;
      if (!cursor && !page.cursor) [count, isCountLive] = [page.runs.length, true];
      reportChange();
    } while (page.isScanning);
  }

  /** A count can take much longer than a page, so polling does not await it. */
  async function loadCount() {
    const startMs = performance.now();
    isCounting = true;
    const response = await getJson("count", filters, signal).catch(() => null);
    [isCounting, count] = [false, response?.count ?? null];
    isCountLive = performance.now() - startMs < MAX_LIVE_COUNT_MS;
    reportChange();
  }

  const refresh = startPolling(signal, async () => {
    if (!isPageLive) return;
    try {
      await loadPage();
    } catch (error) {
      if (error.name !== "InvalidExpression") throw error;
      isPageLive = false;
      return onChange({ error });
    }
    if ((cursor || page.cursor) && isCountLive && !isCounting) loadCount();
  });
  return () => {
    isPageLive = isCountLive = true;
    refresh();
  };
}
