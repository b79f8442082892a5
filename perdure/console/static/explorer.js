// The graph, timeline and history tabs of a run's page, which share one inspector.

import { setRefreshError } from "./api.js";
import { GRAPH_TYPE } from "./components.js";
import { h, patchChildren } from "./dom.js";
import { createGraphView } from "./graph.js";
import { createHistoryView } from "./history.js";
import { createInspector } from "./inspector.js";
import { createTimelineView } from "./timeline.js";

// Each factory returns {element, update(run, hasNewEvents)}.
const VIEW_FACTORIES = {
  graph: createGraphView,
  timeline: createTimelineView,
  history: createHistoryView,
};

export function createExplorer(api, initialRun, query) {
  const viewNames = Object.keys(VIEW_FACTORIES).filter(
    (name) => name !== "graph" || initialRun.type === GRAPH_TYPE,
  );
  const inspector = createInspector(api);
  const tabList = h("div.tabs", { role: "tablist", "aria-label": "Views" });
  const panel = h("div.panel", { role: "tabpanel" });
  let run = initialRun;
  let activeName;
  let activeView;

  /** Keeps a view's state in the URL, so that a link restores it. */
  function setQueryParameter(name, value) {
    if (value) query.set(name, value);
    else query.delete(name);
    history.replaceState(null, "", `${location.hash.split("?")[0]}?${query}`);
  }

  function renderTab(name) {
    const attributes = {
      type: "button",
      role: "tab",
      "aria-selected": String(name === activeName),
      tabindex: name === activeName ? 0 : -1,
      onclick: () => selectTab(name),
    };
    return h("button", attributes, name);
  }

  function mountView(name) {
    activeName = panel.ariaLabel = name;
    activeView = VIEW_FACTORIES[name](api, inspector, query, setQueryParameter);
    inspector.clear();
    panel.replaceChildren(activeView.element);
    patchChildren(tabList, viewNames.map(renderTab));
  }

  function selectTab(name) {
    mountView(name);
    setQueryParameter("view", name);
    activeView.update(run, true)?.catch(setRefreshError);
  }

  panel.onclick = ({ target }) => {
    const isInspectorBelow = inspector.element.offsetTop > panel.offsetTop;
    if (isInspectorBelow && target.closest("[role=option], .node"))
      inspector.element.scrollIntoView({ block: "nearest" });
  };
  tabList.onkeydown = ({ key }) => {
    const offset = { ArrowRight: 1, ArrowLeft: viewNames.length - 1 }[key];
    if (!offset) return;
    const index = (viewNames.indexOf(activeName) + offset) % viewNames.length;
    selectTab(viewNames[index]);
    tabList.children[index].focus();
  };
  mountView(viewNames.includes(query.get("view")) ? query.get("view") : viewNames[0]);
  return {
    element: h("section", tabList, h("div.explorer", panel, inspector.element)),
    update: (latestRun, hasNewEvents) => activeView.update((run = latestRun), hasNewEvents),
  };
}
