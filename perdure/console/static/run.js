// The page of one run.

import { renderActionLog } from "./action_log.js";
import { createRunApi, startPolling } from "./api.js";
import { renderAttributeLinks } from "./attributes.js";
import {
  buildRunListHref,
  GRAPH_TYPE,
  renderBadge,
  renderEmptyState,
  renderPayload,
  renderProperties,
  renderRunLink,
  renderTagLinks,
  renderTime,
} from "./components.js";
import { h, patchChildren } from "./dom.js";
import { createExplorer } from "./explorer.js";
import { formatNumber, formatRunDuration } from "./format.js";
import { renderRunActions } from "./run_actions.js";
import { createLinkCards } from "./run_links.js";
import { renderStatusCards } from "./run_status.js";
import { createStreamsCard } from "./streams.js";

export function renderRunPage(workflowId, query, signal) {
  const api = createRunApi(workflowId, query.get("run"), signal);
  const [header, cards, explorerContainer] = [h("div"), h("div.cards"), h("div")];
  let run;
  let pinnedApi;
  let explorer;
  let linkCards;
  let streamsCard;
  let stack = null;
  let stackEventCount = null; // The run's event count when the stack was last requested.
  let isFetchingStack = false;
  let loadedEventCount = null; // Set only once every part has loaded, so a failure is retried.
  let startedEvent;
  let actionLog;

  const refresh = startPolling(signal, async () => {
    const previousRun = run;
    try {
      run = await api.get("");
    } catch (error) {
      if (error.status !== 404) throw error;
      run = null;
      for (const container of [cards, explorerContainer]) container.replaceChildren();
      return patchChildren(header, h("h1", workflowId), renderEmptyState("There is no such run."));
    }
    if (run.run_id !== previousRun?.run_id) resetForNewRun();
    render();
    refreshStack();
    streamsCard.update(run);
    const hasNewEvents = run.event_count !== loadedEventCount;
    await Promise.all([explorer.update(run, hasNewEvents), refreshCards(hasNewEvents)]);
    loadedEventCount = run.event_count;
  });

  function resetForNewRun() {
    pinnedApi = createRunApi(workflowId, run.run_id, signal);
    stack = stackEventCount = loadedEventCount = startedEvent = actionLog = null;
    linkCards = createLinkCards(pinnedApi);
    explorer = createExplorer(pinnedApi, run, query);
    streamsCard?.close();
    streamsCard = createStreamsCard(pinnedApi);
    explorerContainer.replaceChildren(streamsCard.element, explorer.element);
  }

  async function refreshCards(hasNewEvents) {
    if (run.type !== GRAPH_TYPE)
      startedEvent ??= (await pinnedApi.get("/history", { limit: 1 })).events[0];
    if (hasNewEvents) actionLog = await pinnedApi.get("/actions");
    await linkCards.update(run, hasNewEvents);
    render();
  }

  function render() {
    if (!run) return;
    // A closed run's actions name its run id, so that they cannot affect a later run.
    const actionApi = run.closed ? createRunApi(workflowId, run.run_id) : api;
    patchChildren(header, renderHeader(run, renderRunActions(run, actionApi, refresh)));
    const hasInput = startedEvent?.input !== undefined && startedEvent.input?.length !== 0;
    patchChildren(
      cards,
      renderStatusCards(run, stack, api, refresh),
      linkCards.render(run),
      actionLog && renderActionLog(actionLog),
      hasInput &&
        h(
          "details.card.input-card",
          { open: !!run.closed },
          h("summary", "Input"),
          renderPayload(startedEvent, "input"),
        ),
    );
  }

  /** The stack comes from a decider, which may be slow or absent, so callers do not await this. */
  async function refreshStack() {
    if (isFetchingStack || run.closed || run.stuck || run.type === GRAPH_TYPE) return;
    if (stackEventCount === run.event_count && !stack?.error) return;
    [isFetchingStack, stackEventCount] = [true, run.event_count];
    stack = await api.get("/stack").catch((error) => ({
      error: error.name === "TimeoutError" ? "No decider has responded yet." : error.message,
    }));
    isFetchingStack = false;
    render();
  }

  return h("div", header, cards, explorerContainer);
}

function renderHeader(run, actionButtons) {
  const sourceRun = run.forked_from;
  return [
    h(
      "div.heading",
      h("h1", run.id),
      renderBadge(run.status),
      run.cancel_requested && !run.closed && renderBadge("paused", "cancel requested"),
      run.archived && renderBadge("waiting", "archived"),
      h("div.buttons", actionButtons),
    ),
    run.latest_run_id !== run.run_id &&
      h("p.notice", "This is an earlier run. ", renderRunLink(run.id, null, "Open the latest run")),
    renderProperties([
      ["Type", h("a", { href: buildRunListHref({ type: run.type }) }, run.type)],
      ["Started", renderTime(run.started)],
      ["Duration", formatRunDuration(run)],
      ["Events", formatNumber(run.event_count)],
      ["Queue", run.queue],
      ["Build", run.build_id],
      ["Priority", run.priority !== 0 && run.priority],
      ["Run", h("code", run.run_id)],
      ["Parent", run.parent && renderRunLink(run.parent.workflow_id, run.parent.run_id)],
      [
        sourceRun?.workflow_id === run.id ? "Retry of" : "Forked from",
        sourceRun && renderRunLink(sourceRun.workflow_id, sourceRun.run_id),
      ],
      [
        "Continued from",
        run.continued_from && renderRunLink(run.id, run.continued_from, "earlier run"),
      ],
      ["Continued as", run.continued_as && renderRunLink(run.id, run.continued_as, "next run")],
      ["Tags", run.tags.length > 0 && renderTagLinks(run.tags)],
      [
        "Attributes",
        Object.keys(run.attributes).length > 0 && renderAttributeLinks(run.attributes),
      ],
    ]),
  ];
}
