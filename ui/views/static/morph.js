// In-place DOM updates, which preserve focus, open menus, slider positions and loaded images.

/** Return whether attribute `name` is set client-side, and so must survive an update. */
function isClientAttribute(node, name) {
  if (name === "open") return true;
  if (name === "style") return node.classList.contains("slider");
  return node.hasAttribute("data-preview") && ["src", "href"].includes(name);
}

/** Return the key by which old and new nodes are matched. */
function getNodeKey(node) {
  if (node.nodeType !== Node.ELEMENT_NODE) return node.nodeName;
  return [node.nodeName, node.id, node.dataset.key, node.dataset.do, node.dataset.preview, node.classList[0]].join("|");
}

function morphNode(node, expectedNode) {
  if (node.nodeType !== Node.ELEMENT_NODE) {
    if (node.nodeValue !== expectedNode.nodeValue) node.nodeValue = expectedNode.nodeValue;
    return;
  }
  for (const name of node.getAttributeNames()) {
    if (!expectedNode.hasAttribute(name) && !isClientAttribute(node, name)) node.removeAttribute(name);
  }
  for (const { name, value } of expectedNode.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  morphChildren(node, expectedNode);
}

function morphChildren(parent, expectedParent) {
  const unmatchedNodes = [...parent.childNodes];
  const children = [...expectedParent.childNodes].map((expectedNode) => {
    const index = unmatchedNodes.findIndex((node) => getNodeKey(node) === getNodeKey(expectedNode));
    if (index < 0) return expectedNode;
    const [node] = unmatchedNodes.splice(index, 1);
    morphNode(node, expectedNode);
    return node;
  });
  unmatchedNodes.forEach((node) => node.remove());
  children.forEach((node, index) => {
    if (parent.childNodes[index] !== node) parent.insertBefore(node, parent.childNodes[index] ?? null);
  });
}

/** Update the children of `element` to match `html`, reusing existing nodes. */
function morphElement(element, html) {
  const template = document.createElement("template");
  template.innerHTML = html.replace(/>\s*\n\s*</g, "><");
  morphChildren(element, template.content);
}
