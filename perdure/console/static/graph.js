// The graph view: a task graph with one column per stage, colored by task state.

import { setRefreshError } from "./api.js";
import { renderEmptyState } from "./components.js";
import { renderSearchInput } from "./dialog.js";
import { createSvgElement, debounce, h, patchChildren } from "./dom.js";
import { formatCount, formatIdentifier, formatNumber } from "./format.js";

const NODE_SIZE = { width: 164, height: 46 }; // Must match .node in run.css.
const GRID_STEP = { x: 216, y: 62 };
const MARGIN_PX = 20;
const MAX_EDGES = 5000;
const MAX_CENTERED_ROWS = 8;

/** Orders each column by the mean y of its tasks' parents, which avoids most edge crossings. */
function computeLayout(tasks) {
  const columns = [...Map.groupBy(tasks, (task) => task.stage)].sort(([a], [b]) => a - b);
  const rowCount = Math.max(1, ...columns.map(([, column]) => column.length));
  const positions = new Map();
  const computeMeanParentY = ({ parents }) =>
    parents.reduce((sum, id) => sum + (positions.get(id)?.y ?? 0), 0) / (parents.length || 1);
  columns.forEach(([, column], columnIndex) => {
    const x = MARGIN_PX + columnIndex * GRID_STEP.x;
    const rowOffset = rowCount > MAX_CENTERED_ROWS ? 0 : (rowCount - column.length) / 2;
    column
      .map((task) => [computeMeanParentY(task), task.id])
      .sort(([a], [b]) => a - b)
      .forEach(([, id], rowIndex) =>
        positions.set(id, { x, y: MARGIN_PX + (rowOffset + rowIndex) * GRID_STEP.y }),
      );
  });
  const width = 2 * MARGIN_PX + (columns.length - 1) * GRID_STEP.x + NODE_SIZE.width;
  const height = 2 * MARGIN_PX + (rowCount - 1) * GRID_STEP.y + NODE_SIZE.height;
  return { positions, width, height };
}

/** Returns SVG path data: a horizontal line, then a curve in the gap before the target's column. */
function buildEdgePath(source, target) {
  const [startY, endY] = [source, target].map(({ y }) => y + NODE_SIZE.height / 2);
  const gap = GRID_STEP.x - NODE_SIZE.width;
  const controlX = target.x - gap / 2;
  const line = `M${source.x + NODE_SIZE.width} ${startY}H${target.x - gap}`;
  return `${line}C${controlX} ${startY} ${controlX} ${endY} ${target.x} ${endY}`;
}

export function createGraphView(api, inspector, query, setQueryParameter) {
  const searchInput = renderSearchInput("search", "Find by id");
  const stateFilters = h("span.state-filters");
  const canvas = h("div.graph-canvas");
  let graph;
  let run;
  let selectedId = query.get("task");
  let selectedState = null;
  let latestRequestId = 0;
  let loadedRequestId = 0;

  async function loadGraph() {
    const requestId = ++latestRequestId;
    const filters = { state: selectedState, search: searchInput.value, task_id: selectedId };
    const response = await api.get("/graph", filters);
    if (requestId !== latestRequestId) return;
    const isFirstLoad = !graph;
    [graph, loadedRequestId] = [response, requestId];
    render();
    if (isFirstLoad)
      canvas
        .querySelector("[aria-pressed=true]")
        ?.scrollIntoView({ block: "center", inline: "center" });
  }

  const applyFilters = () => loadGraph().then(() => canvas.scrollTo(0, 0), setRefreshError);
  searchInput.oninput = debounce(applyFilters);

  function renderStateFilter([state, count]) {
    const isSelected = state === selectedState;
    const onclick = () => {
      selectedState = isSelected ? null : state;
      applyFilters();
    };
    return h(
      "button.badge",
      { type: "button", "data-state": state, "aria-pressed": String(isSelected), onclick },
      `${formatNumber(count)} ${formatIdentifier(state)}`,
    );
  }

  function render() {
    const { positions, width, height } = computeLayout(graph.tasks);
    const edges = graph.tasks.flatMap((task) =>
      task.parents.filter((id) => positions.has(id)).map((id) => [id, task.id]),
    );
    const selectedEdges = edges.filter((edge) => edge.includes(selectedId));
    const buildPath = (pathEdges) =>
      pathEdges
        .slice(0, MAX_EDGES)
        .map(([sourceId, targetId]) =>
          buildEdgePath(positions.get(sourceId), positions.get(targetId)),
        )
        .join("");
    const renderNode = (task) =>
      h(
        "button.node",
        {
          type: "button",
          title: task.id,
          "data-state": task.state,
          "aria-pressed": String(task.id === selectedId),
          style: { left: `${positions.get(task.id).x}px`, top: `${positions.get(task.id).y}px` },
          onclick() {
            selectedId = task.id;
            setQueryParameter("task", task.id);
            render();
          },
        },
        h("span.truncate", task.id),
        h("small.truncate", `${formatIdentifier(task.state)} · ${task.activity ?? "container"}`),
      );
    // The selected state stays listed when its last task has left it, so that it can be cleared.
    const counts = { ...graph.counts };
    if (selectedState) counts[selectedState] ??= 0;
    patchChildren(
      stateFilters,
      Object.entries(counts).map(renderStateFilter),
      graph.left_out > 0 && h("span.muted", `${formatCount(graph.left_out, "task")} not drawn`),
    );
    if (!graph.tasks.length) return patchChildren(canvas, renderEmptyState("No tasks match."));
    patchChildren(
      canvas,
      createSvgElement(
        "svg",
        { width, height, "aria-hidden": "true" },
        createSvgElement("path", { d: buildPath(edges) }),
        createSvgElement("path", { class: "selected", d: buildPath(selectedEdges) }),
      ),
      graph.tasks.map(renderNode),
    );
    const selectedTask = graph.tasks.find((task) => task.id === selectedId);
    if (selectedTask) inspector.showTask(selectedTask, run);
  }

  return {
    element: h("div.graph", h("div.toolbar", searchInput, stateFilters), canvas),
    async update(latestRun, hasNewEvents) {
      run = latestRun;
      if (hasNewEvents || !run.closed || loadedRequestId !== latestRequestId) await loadGraph();
    },
  };
}
