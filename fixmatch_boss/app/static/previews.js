// An item's image or text. `data-item` is set once it has been painted, and only then does an answer count.
import {fetchJson, getModalityName, showNotice} from "./api.js";
import {createElement, setChildren} from "./dom.js";

const RETRY_INTERVAL_MS = 1500;

async function loadContent(itemId, size) {
  const src = `items/${itemId}/${size}`;
  if (getModalityName() === "text") {
    const response = await fetch(src);
    if (!response.ok) throw new Error(`HTTP error ${response.status}.`);
    return createElement("blockquote", {dir: "auto"}, await response.text());
  }
  const image = createElement("img", {alt: "", draggable: false});
  await new Promise((onload, onerror) => Object.assign(image, {onload, onerror, src}));
  return image;
}

// Returns an element that loads the item at once. Call its `markWhenPainted` after inserting it later.
export function createPreview(itemId, size = "small", onPaint = () => {}) {
  const node = createElement("div.preview");
  let isLoaded = false;
  node.markWhenPainted = () => {
    delete node.dataset.item;
    if (!isLoaded) return;
    // A message posted from an animation frame is handled after that frame has been rendered.
    requestAnimationFrame(() => {
      const {port1, port2} = new MessageChannel();
      port1.onmessage = () => {
        port1.close();
        if (!node.isConnected) return;
        node.dataset.item = itemId;
        onPaint();
      };
      port2.postMessage(null);
    });
  };

  async function showContent() {
    try {
      setChildren(node, await loadContent(itemId, size));
      isLoaded = true;
      node.markWhenPainted();
    } catch {
      const name = await fetchJson(`items/${itemId}`).then(item => item.name, () => `This ${getModalityName()}`);
      setChildren(node, createElement("span.missing", {}, `${name} is missing, or could not be loaded.`));
      node.retryLoad = () => { node.retryLoad = null; showContent(); };
      setTimeout(() => node.isConnected && node.retryLoad?.(), RETRY_INTERVAL_MS);
    }
  }

  showContent();
  return node;
}

export const isPainted = preview => Boolean(preview) && "item" in preview.dataset;

// Returns whether `preview` has been painted, and otherwise tells the user that the answer was ignored.
export function requirePainted(preview) {
  if (!isPainted(preview)) showNotice(`No answer was recorded, since the ${getModalityName()} was not on screen yet.`);
  return isPainted(preview);
}
