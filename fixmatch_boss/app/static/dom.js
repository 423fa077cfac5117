// DOM helpers. User-supplied strings enter the page only as text nodes and attribute values.

// `selector` is a tag name followed by optional CSS classes, such as "p.card.warning".
export function createElement(selector, properties = {}, ...children) {
  const [tagName, ...cssClasses] = selector.split(".");
  const node = document.createElement(tagName);
  node.classList.add(...cssClasses);
  for (const [key, value] of Object.entries(properties)) {
    if (key.startsWith("aria-") || key === "role") node.setAttribute(key, value);
    else node[key] = value;
  }
  return setChildren(node, ...children);
}

// Falsy children are skipped, so that callers can write `condition && child`.
export function setChildren(node, ...children) {
  node.replaceChildren(...children.flat(2).filter(Boolean));
  return node;
}

export const formatPercent = fraction => `${Math.round(100 * fraction)}%`;
export const formatCount = (count, unit) => `${count.toLocaleString()} ${unit}${count === 1 ? "" : "s"}`;
export const createKeyHint = key => createElement("kbd", {}, key);
export const createHiddenText = text => createElement("span.visually-hidden", {}, text);  // for screen readers
export const createButton = (text, onclick, key, selector = "button") =>
  createElement(selector, {type: "button", onclick}, text, key && [" ", createKeyHint(key)]);
export const formatAddress = (screenName, parameters) =>
  `#${screenName}?${new URLSearchParams(Object.entries(parameters).filter(([, value]) => (value ?? "") !== ""))}`;

// Calls `render` only when its arguments change, so that a refit does not reset the keyboard focus.
export function memoizeRender(render) {
  let previousKey;
  return (...args) => {
    const key = JSON.stringify(args), hasChanged = key !== previousKey;
    previousKey = key;
    if (hasChanged) render(...args);
  };
}

// Runs `render`, which replaces the content of `container`, and restores the focus to the element of the same id.
export function renderKeepingFocus(container, render) {
  const focusedId = container.contains(document.activeElement) ? document.activeElement.id : null;
  render();
  if (focusedId !== null) (document.getElementById(focusedId) ?? document.querySelector("main")).focus();
}
