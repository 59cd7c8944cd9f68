// Updates the page in place, so that focus, caret and scroll positions survive a render.

/**
 * Whether the view last asked for each <details> to be open. The attribute
 * cannot tell, because the user changes it too.
 * @type {WeakMap<Element, boolean>}
 */
const askedOpen = new WeakMap();

/**
 * The render that waits, or null while renders go through.
 * @type {(() => void) | null}
 */
let heldRender = null;

function holdRendering() {
  heldRender ??= () => {};
}

function resumeRendering() {
  const render = heldRender;
  heldRender = null;
  render?.();
}

/**
 * @param {Element} root
 * @param {string} html what root should hold
 */
function morph(root, html) {
  if (heldRender) {
    heldRender = () => morph(root, html);
    return;
  }
  const template = document.createElement("template");
  template.innerHTML = html;
  for (const details of template.content.querySelectorAll("details")) askedOpen.set(details, details.open);
  morphChildren(root, template.content);
}

/**
 * Only nodes with the same key can be two states of one thing.
 * @param {Node} node
 * @returns {string}
 */
function keyOf(node) {
  if (!(node instanceof Element)) return node.nodeName;
  const { key, testid } = node.dataset;
  return [node.nodeName, node.id, key, testid, node.getAttribute("name"), node.classList[0]].join("\n");
}

/**
 * @param {Element} parent
 * @param {ParentNode} wanted
 */
function morphChildren(parent, wanted) {
  /** @type {Map<string, ChildNode[]>} */
  const unused = new Map();
  for (const node of Array.from(parent.childNodes).reverse()) {
    const key = keyOf(node);
    if (!unused.get(key)?.push(node)) unused.set(key, [node]);
  }
  const children = Array.from(wanted.childNodes, (want) => {
    const node = unused.get(keyOf(want))?.pop();
    if (node) morphNode(node, want);
    return node ?? want;
  });
  for (const nodes of unused.values()) nodes.forEach((node) => node.remove());

  // Moving a node takes its focus away, so the others move around the focused one.
  let next = parent.firstChild;
  for (const child of children) {
    if (child === next || child.contains(document.activeElement)) next = child.nextSibling;
    else parent.insertBefore(child, next);
  }
}

/**
 * What the user typed, ticked, chose or opened stays until the view changes its own mind.
 * @param {Node} node
 * @param {Node} want
 */
function morphNode(node, want) {
  if (!(node instanceof Element)) {
    if (node.nodeValue !== want.nodeValue) node.nodeValue = want.nodeValue;
    return;
  }
  if (node instanceof HTMLDetailsElement) {
    const asked = want.open;
    if (asked === (askedOpen.get(node) ?? false)) want.open = node.open;
    askedOpen.set(node, asked);
  }
  if (node.isEqualNode(want) && !node.querySelector("details")) return;
  for (const name of new Set([...node.getAttributeNames(), ...want.getAttributeNames()])) {
    const value = want.getAttribute(name);
    if (value === node.getAttribute(name)) continue;
    if (value === null) node.removeAttribute(name);
    else node.setAttribute(name, value);
    if (name === "checked" || name === "selected") node[name] = value !== null;
    if (name === "value" && node instanceof HTMLInputElement && node.value !== (value ?? "")) node.value = value ?? "";
  }
  morphChildren(node, want);
}
