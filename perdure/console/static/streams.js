// The card that shows one of a run's streams as it is written.

import { setRefreshError } from "./api.js";
import { h, patchChildren } from "./dom.js";
import { formatNumber } from "./format.js";
import { parseJson } from "./json.js";

const MAX_SHOWN_ITEMS = 5000;
const MAX_ITEM_LENGTH = 2000;
const RECONNECT_DELAY_MS = 1000;

/** Yields lists of server-sent events. An EventSource could not send the Authorization header. */
async function* readEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let remainder = "";
  for (let chunk; !(chunk = await reader.read()).done;) {
    const blocks = (remainder + chunk.value).split("\n\n");
    remainder = blocks.pop();
    yield blocks.map((block) =>
      Object.fromEntries(block.split("\n").map((line) => line.split(/: (.*)/s))),
    );
  }
}

/** Passes each list of items and resets to `onEvents`, and reconnects until the stream ends. */
async function followStream(api, name, signal, onEvents) {
  let after;
  while (!signal.aborted) {
    try {
      const response = await api.open("/streams/-", { name, after }, signal);
      if (response.status === 204) return;
      for await (const events of readEvents(response)) {
        const items = events.filter((event) => event.id);
        after = items.at(-1)?.id ?? after;
        if (items.length) onEvents(items);
        if (events.at(-1)?.event === "end") return;
      }
    } catch (error) {
      if (error.status < 500) throw error;
    }
    await new Promise((resolve) => setTimeout(resolve, RECONNECT_DELAY_MS));
  }
}

function renderItem(data) {
  const isText = data.startsWith('"');
  const text = isText ? parseJson(data) : data;
  const shownText = text.length > MAX_ITEM_LENGTH ? `${text.slice(0, MAX_ITEM_LENGTH)}…` : text;
  return h(isText ? "span" : "div", shownText);
}

/** Reads one stream at a time, because a browser has few connections to a server. */
export function createStreamsCard(api) {
  const select = h("select", { "aria-label": "Stream", onchange: showSelectedStream });
  const counter = h("span.muted");
  const output = h("pre.stream-items", { tabindex: 0, "aria-label": "Stream items" });
  const element = h("section.card.stream-card", { hidden: true });
  element.append(h("header", h("h2", "Stream"), select, counter), output);
  let controller;

  function showSelectedStream() {
    controller?.abort();
    controller = new AbortController();
    let itemCount = 0;
    output.replaceChildren();
    counter.textContent = "";
    followStream(api, select.value, AbortSignal.any([controller.signal, api.signal]), (events) => {
      const isAtEnd = output.scrollHeight - output.scrollTop - output.clientHeight < 20;
      for (const { event, data } of events) {
        if (event === "reset") {
          itemCount -= Number(data);
          for (const item of [...output.children].slice(-Number(data))) item.remove();
        } else {
          itemCount += 1;
          output.append(renderItem(data));
        }
      }
      for (let count = output.childElementCount; count > MAX_SHOWN_ITEMS; count--)
        output.firstChild.remove();
      const shownCount = output.childElementCount;
      const prefix = shownCount < itemCount ? `the last ${formatNumber(shownCount)} of ` : "";
      counter.textContent = `${prefix}${formatNumber(itemCount)} item${itemCount === 1 ? "" : "s"}`;
      if (isAtEnd) output.scrollTop = output.scrollHeight;
    }).catch(setRefreshError);
  }

  return {
    element,
    close: () => controller?.abort(),
    update({ streams }) {
      if (streams.length === select.length) return;
      patchChildren(select, streams.map((name) => h("option", { value: name }, name)));
      element.hidden = false;
      if (!controller) showSelectedStream();
    },
  };
}
