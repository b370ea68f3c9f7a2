// Elements. Data enters the page only as text nodes, so that nothing in it can become markup.

const TOAST_MS = 2000;

const byId = (id) => document.getElementById(id);

function el(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

// Gives `parent` these children, and touches only what differs. So a selection and the focus
// survive a poll, and a screen reader does not repeat itself. Since an old node may stay in the
// place of a new one, give the children no listeners: use `action`.
function show(parent, ...children) {
  const wanted = [...el("div", "", ...children).childNodes];
  const present = [...parent.childNodes];
  for (const [index, node] of wanted.entries()) {
    const old = present[index];
    if (!old) parent.append(node);
    else if (old.isEqualNode(node)) continue;
    else if (old.cloneNode().isEqualNode(node.cloneNode())) show(old, ...node.childNodes);
    else old.replaceWith(node);
  }
  for (const extra of present.slice(wanted.length)) extra.remove();
}

// A button that calls the listener that `onAction` was given for `name`, with `value`.
function action(name, value, className, ...children) {
  const button = el("button", className, ...children);
  button.type = "button";
  button.name = name;
  button.value = value;
  return button;
}

function onAction(name, listener) {
  document.addEventListener("click", (event) => {
    const button = event.target.closest("button");
    if (button?.name === name) listener(button.value, event);
  });
}

let toastTimer;

function toast(text) {
  clearTimeout(toastTimer);
  show(byId("toast"), text);
  toastTimer = setTimeout(() => show(byId("toast")), TOAST_MS);
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    toast("Copied");
  } catch {
    // Over plain HTTP from another machine, browsers have no `navigator.clipboard`.
    toast(copyBySelecting(text) ? "Copied" : "This browser does not allow copying");
  }
}

function copyBySelecting(text) {
  const focused = document.activeElement;
  const field = el("textarea", "unseen");
  field.value = text;
  document.body.append(field);
  field.select();
  const copied = document.execCommand("copy");
  field.remove();
  focused.focus();
  return copied;
}

// The second click of a double click, which would remove whatever moved under the pointer.
const isRepeatedClick = (event) => event.detail > 1;
