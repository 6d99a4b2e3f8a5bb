// Builds elements. Strings only ever become text nodes, so no name can be taken for markup.

export function h(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

export function show(element, ...children) {
  element.replaceChildren(...present(children));
}

/**
 * Like `show`, but changes the nodes that are there, so that scroll positions, focus and selections stay.
 * A node that stays keeps its listeners. So an element that has any needs a `data-key` which says what it acts on.
 */
export function patch(element, ...children) {
  const old = Map.groupBy(element.childNodes, identity);
  const nodes = present(children).map((child) => {
    const node = child instanceof Node ? child : new Text(child);
    const twin = old.get(identity(node))?.shift();
    return twin ? update(twin, node) : node;
  });
  for (const node of [...old.values()].flat()) node.remove();
  let next = element.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else element.insertBefore(node, next);
  }
}

function identity(node) {
  return node instanceof Element ? `${node.nodeName} ${node.getAttribute("class")} ${node.dataset.key}` : node.nodeName;
}

function update(node, model) {
  if (node.isEqualNode(model)) return node;
  if (node instanceof Text) return Object.assign(node, { data: model.data });
  for (const name of node.getAttributeNames()) if (!model.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of model.attributes) if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  patch(node, [...model.childNodes]);
  return node;
}

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  element.append(...present(children));
  return element;
}

function present(children) {
  return children.flat(Infinity).filter((child) => child != null && child !== false);
}
