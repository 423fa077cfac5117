// A virtualized list with a cursor and a selection: tiles for images, and table rows for texts.
import {app, fetchJson, getModalityName} from "./api.js";
import {createElement, memoizeRender, setChildren} from "./dom.js";
import {createPreview} from "./previews.js";

const SCROLL_DEBOUNCE_MS = 90;  // previews load only once scrolling pauses
const MIN_TILE_WIDTH = 150, MIN_COLUMN_COUNT = 3, CAPTION_HEIGHT = 28, TEXT_ROW_HEIGHT = 92, HEADER_HEIGHT = 30;
const MAX_HIDDEN_FRACTION = 0.05;  // of a row that counts as visible: any more could hide its prediction

// `getCaption(index)` returns plain data, from which `createCaption` makes a tile's caption.
export function createGrid({getCaption, createCaption, onOpen, onRender}) {
  const isTable = getModalityName() === "text", columnNames = isTable ? app.state.columns : [];
  const cellProperties = isTable ? {role: "gridcell"} : {}, headerHeight = isTable ? HEADER_HEIGHT : 0;
  const content = createElement("div.grid-content", {role: isTable ? "rowgroup" : "presentation"});
  const header = isTable && createElement("div.table-header", {role: "row"},
    ["Text", "Class", ...columnNames].map(name => createElement("div", {role: "columnheader"}, name)));
  const node = createElement("div.grid", {tabIndex: 0, role: isTable ? "grid" : "listbox", "aria-label": "The pool", "aria-multiselectable": true},
    header, content);
  node.style.setProperty("--extra-columns", "minmax(110px, 180px) ".repeat(columnNames.length) || "0");
  const tilesByIndex = new Map(), selectedIndices = new Set(), paintedIndices = new Set(), seenIndices = new Set();
  let itemIds = [], cursorIndex = 0, anchorIndex = 0, columnCount = 1, rowHeight = 1, debounceTimer;
  const getViewportHeight = () => node.clientHeight - headerHeight;

  // Selects from `anchorIndex` to `index` if `isRange`, and otherwise toggles `index`.
  function updateSelection(index, isRange) {
    if (isRange) for (let i = Math.min(anchorIndex, index); i <= Math.max(anchorIndex, index); i++) selectedIndices.add(i);
    else if (!selectedIndices.delete(anchorIndex = index)) selectedIndices.add(index);
    cursorIndex = index;
    render();
  }

  function appendTile(index) {
    const enlargeIcon = createElement("span.enlarge", {title: "Enlarge", "aria-hidden": true, onclick: event => {
      event.stopPropagation();
      onOpen(cursorIndex = index);
    }});
    const caption = createElement("span.grow"), extraCells = columnNames.map(() => createElement("div.cell", cellProperties));
    const tile = createElement("div.tile", {role: isTable ? "row" : "option", id: `tile-${index}`, onclick: event => updateSelection(index, event.shiftKey)},
      createElement("div.frame", cellProperties), createElement("div.caption", cellProperties, caption, enlargeIcon), extraCells);
    tile.dataset.itemId = itemIds[index];
    tile.renderCaption = memoizeRender(data => setChildren(caption, createCaption(data)));
    tile.loadContent = () => {
      tile.loadContent = null;
      setChildren(tile.firstChild, createPreview(itemIds[index], "small", () => { paintedIndices.add(index); recordSeenIndices(); }));
      const showCells = ({cells}) => cells.forEach((text, column) => setChildren(extraCells[column], text));
      if (extraCells.length) fetchJson(`items/${itemIds[index]}`).then(showCells, () => {});
    };
    return content.appendChild(tile);
  }

  const loadPreviews = () => tilesByIndex.forEach(tile => tile.loadContent?.());

  function recordSeenIndices() {
    for (const index of [...listVisibleIndices(), ...selectedIndices.has(cursorIndex) ? [cursorIndex] : []]) {
      if (paintedIndices.has(index)) seenIndices.add(index);
    }
    onRender();
  }

  function render() {
    columnCount = isTable ? 1 : Math.max(MIN_COLUMN_COUNT, Math.floor(node.clientWidth / MIN_TILE_WIDTH));
    const width = node.clientWidth / columnCount;
    rowHeight = isTable ? TEXT_ROW_HEIGHT : Math.round(width) + CAPTION_HEIGHT;
    content.style.height = `${Math.ceil(itemIds.length / columnCount) * rowHeight}px`;
    const startIndex = Math.max(0, Math.floor(node.scrollTop / rowHeight) - 1) * columnCount;
    const endIndex = Math.min(itemIds.length, (Math.ceil((node.scrollTop + node.clientHeight) / rowHeight) + 1) * columnCount);
    for (const [index, tile] of tilesByIndex) {
      if (index >= startIndex && index < endIndex) continue;
      tile.remove();
      tilesByIndex.delete(index);
      paintedIndices.delete(index);
    }
    for (let index = startIndex; index < endIndex; index++) {
      if (!tilesByIndex.has(index)) tilesByIndex.set(index, appendTile(index));
      const tile = tilesByIndex.get(index);
      const bounds = {top: Math.floor(index / columnCount) * rowHeight, height: rowHeight, ...!isTable && {left: (index % columnCount) * width, width}};
      for (const [property, pixels] of Object.entries(bounds)) tile.style[property] = `${pixels}px`;
      tile.setAttribute("aria-selected", selectedIndices.has(index));
      tile.classList.toggle("cursor", index === cursorIndex);
      tile.renderCaption(getCaption(index));
    }
    node.setAttribute("aria-activedescendant", tilesByIndex.get(cursorIndex)?.id ?? "");
    recordSeenIndices();
  }

  function listVisibleIndices() {
    const startIndex = Math.ceil(node.scrollTop / rowHeight - MAX_HIDDEN_FRACTION) * columnCount;
    const endIndex = Math.floor((node.scrollTop + getViewportHeight()) / rowHeight + MAX_HIDDEN_FRACTION) * columnCount;
    return Array.from({length: Math.max(0, Math.min(itemIds.length, endIndex) - startIndex)}, (_, offset) => startIndex + offset);
  }

  function moveCursor(index, extendsSelection) {
    cursorIndex = Math.max(0, Math.min(itemIds.length - 1, index));
    const rowTop = Math.floor(cursorIndex / columnCount) * rowHeight;
    node.scrollTop = Math.max(Math.min(node.scrollTop, rowTop), rowTop + rowHeight - getViewportHeight());
    if (extendsSelection) updateSelection(cursorIndex, true);
    else { anchorIndex = cursorIndex; render(); }
  }

  node.onscroll = () => {
    render();
    clearTimeout(debounceTimer);
    debounceTimer = setTimeout(loadPreviews, SCROLL_DEBOUNCE_MS);
  };
  node.onkeydown = event => {
    const offset = {ArrowUp: -columnCount, ArrowDown: columnCount, ...!isTable && {ArrowLeft: -1, ArrowRight: 1}}[event.key];
    if (!itemIds.length) return;
    if (offset) moveCursor(cursorIndex + offset, event.shiftKey);
    else if (event.key === " ") updateSelection(cursorIndex, false);
    else if (event.key === "Enter") onOpen(cursorIndex);
    else return;
    event.preventDefault();
  };
  new ResizeObserver(() => { if (node.isConnected) render(), loadPreviews(); }).observe(node);
  return {
    node, selectedIndices, render, listVisibleIndices, moveCursor,
    getCursorIndex: () => cursorIndex,
    isSeen: index => seenIndices.has(index),  // whether the item has been painted inside the viewport
    scrollToNextPage() {
      const nextIndex = (listVisibleIndices().at(-1) ?? -1) + 1;
      if (nextIndex < itemIds.length) node.scrollTop = Math.floor((cursorIndex = nextIndex) / columnCount) * rowHeight;
    },
    setItems(newItemIds) {
      [itemIds, cursorIndex, anchorIndex, node.scrollTop] = [newItemIds, 0, 0, 0];
      for (const collection of [tilesByIndex, selectedIndices, paintedIndices, seenIndices]) collection.clear();
      setChildren(content);
      render();
      loadPreviews();
    },
  };
}
