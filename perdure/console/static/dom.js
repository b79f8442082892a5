// Creates and updates DOM elements. Strings only ever become text nodes or attribute values.

function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name === "style") Object.assign(element.style, value);
    else if (name.startsWith("on")) element[name] = value;
    else if (value === true) element.setAttribute(name, "");
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  for (const child of toNodes(children)) element.append(child);
  return element;
}

function toNodes(children) {
  return children
    .flat(Infinity)
    .filter((child) => child != null && child !== false && child !== "")
    .map((child) => (child instanceof Node ? child : document.createTextNode(child)));
}

/** Creates an element, as in hyperscript: `h("a.tag", {href}, "text")`. Attributes are optional. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const attributes = children[0]?.constructor === Object ? children.shift() : null;
  const element = populateElement(document.createElement(tag), attributes, children);
  element.classList.add(...classes);
  return element;
}

export function createSvgElement(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  return populateElement(element, attributes, children);
}

/** Changes only what differs, so that focus, selection and scroll position survive a refresh. */
export function patchChildren(parent, ...children) {
  reconcileChildren(parent, toNodes(children));
}

function reconcileChildren(parent, newNodes) {
  // An element with a data-key is reused only for that key, so the focus stays on the same record.
  const getKey = (node) => node.dataset?.key;
  const newKeys = new Set([undefined, ...newNodes.map(getKey)]);
  for (const node of [...parent.childNodes]) if (!newKeys.has(getKey(node))) node.remove();
  newNodes.forEach((newNode, index) => {
    const oldNode = parent.childNodes[index];
    if (oldNode && getKey(oldNode) === getKey(newNode)) reconcileNode(oldNode, newNode);
    else parent.insertBefore(newNode, oldNode ?? null);
  });
  while (parent.childNodes.length > newNodes.length) parent.lastChild.remove();
}

function reconcileNode(oldNode, newNode) {
  if (oldNode.nodeName !== newNode.nodeName) return oldNode.replaceWith(newNode);
  if (oldNode.nodeType === Node.TEXT_NODE) {
    if (oldNode.data !== newNode.data) oldNode.data = newNode.data;
    return;
  }
  // The `open` attribute of a <details> is left alone, since the user controls it.
  for (const name of oldNode.getAttributeNames()) {
    if (name !== "open" && !newNode.hasAttribute(name)) oldNode.removeAttribute(name);
  }
  for (const { name, value } of newNode.attributes) {
    if (name === "open" || oldNode.getAttribute(name) === value) continue;
    // The content security policy forbids setting `style` as an attribute.
    if (name === "style") oldNode.style.cssText = value;
    else oldNode.setAttribute(name, value);
  }
  oldNode.onclick = newNode.onclick;
  reconcileChildren(oldNode, [...newNode.childNodes]);
}

export function debounce(callback, delayMs = 200) {
  let timer;
  return () => {
    clearTimeout(timer);
    timer = setTimeout(callback, delayMs);
  };
}
