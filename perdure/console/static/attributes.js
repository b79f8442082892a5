// A run's attributes, each a link to the runs that have the same value.

import { buildRunListHref } from "./components.js";
import { h } from "./dom.js";

/** Returns `value` in the syntax of a `where` expression, which is Python's. */
function formatLiteral(value) {
  if (typeof value === "boolean") return value ? "True" : "False";
  return JSON.stringify(value);
}

export function renderAttributeLinks(attributes, maxCount = Infinity) {
  const entries = Object.entries(attributes);
  const renderLink = ([name, value]) =>
    h(
      "a.tag",
      { href: buildRunListHref({ where: `${name} == ${formatLiteral(value)}` }) },
      `${name}: `,
      h("b", typeof value === "string" ? value : formatLiteral(value)),
    );
  return [
    entries.slice(0, maxCount).map(renderLink),
    entries.length > maxCount && h("small.muted", `${entries.length - maxCount} more`),
  ];
}
