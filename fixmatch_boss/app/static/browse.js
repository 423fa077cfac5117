// The Browse screen: a filtered list of the pool, for labeling many items at once. The filter is in the address.
import {createAnswerChip, getAnswer, saveClass, saveLabels, SKIPPED} from "./answers.js";
import {app, fetchJson, getClassNames, getModalityName, showNotice} from "./api.js";
import {createClassCombobox} from "./class_combobox.js";
import {createClassButtons, createClassChip, getClassColor, getClassSignature, IGNORE} from "./class_keys.js";
import {createButton, createElement, createKeyHint, formatAddress, formatCount, memoizeRender, setChildren} from "./dom.js";
import {createGrid} from "./grid.js";
import {openViewer} from "./viewer.js";

const VIEW_TITLES = {
  unsure: "Lowest confidence", unfamiliar: "Unfamiliar", labeled: "Labeled", suspects: "Possible label errors",
  skipped: "Skipped", all: "All items",
};
const openView = (view, query) => { location.hash = formatAddress("browse", {view, query}); };

function createCaption({answer, prediction, percent, isUnfamiliar}) {
  if (answer) return createAnswerChip(answer);
  if (!prediction) return "no prediction";
  return isUnfamiliar ? `unfamiliar, ${prediction}?` : createClassChip(prediction, `${percent}% ${prediction}`);
}

export function createBrowseScreen({view = app.state.quality ? "unsure" : "all", query = "", item: initialItem}) {
  // The order and the predictions stay as loaded until a refresh, so that a refit never moves a tile.
  let results = {items: [], predictions: [], percents: [], classes: []}, unfamiliarIndices = new Set();
  let loadedFitVersion, loadMessage = "Loading…", isConfirming = false;

  function getCaption(index) {
    const prediction = results.classes[results.predictions[index]], answer = getAnswer(results.items[index]);
    return {
      answer, prediction: getClassNames().includes(prediction) ? prediction : null, percent: results.percents[index],
      isUnfamiliar: unfamiliarIndices.has(index), color: getClassColor(answer?.className ?? prediction),
    };
  }

  // An unfamiliar item's prediction counts only if the user has selected that item.
  function isConfirmable(index) {
    const {answer, prediction, isUnfamiliar} = getCaption(index);
    const isUnanswered = !answer || (answer.className === SKIPPED && !answer.isAudit);
    return grid.isSeen(index) && prediction && isUnanswered && (!isUnfamiliar || grid.selectedIndices.has(index));
  }

  const listConfirmableIndices = () =>
    (grid.selectedIndices.size ? [...grid.selectedIndices] : grid.listVisibleIndices()).filter(isConfirmable);

  async function loadResults() {
    loadedFitVersion = app.state.fitVersion;
    try {
      results = await fetchJson(`grid?${new URLSearchParams({view, query})}`);
      [unfamiliarIndices, loadMessage] = [new Set(results.unfamiliarIndices), ""];
      grid.setItems(results.items);
      if (grid.node.isConnected && results.items.includes(Number(initialItem))) openItem(results.items.indexOf(Number(initialItem)));
      initialItem = undefined;
    } catch (error) {
      [loadMessage, loadedFitVersion] = [error.message, -1];
    }
    app.render();
  }

  function openItem(index) {
    openViewer(results.items, index, {onNavigate(newIndex) {
      if (!grid.node.isConnected) return;
      history.replaceState(null, "", formatAddress("browse", {view, query, item: results.items[newIndex]}));
      if (newIndex !== null) grid.moveCursor(newIndex, false);
    }});
  }

  // Without a selection, labels the item at the cursor, provided that it is in view and the grid has the focus.
  async function labelWithClass(className, isNewClass) {
    const isCursorActive = document.activeElement === grid.node && grid.listVisibleIndices().includes(grid.getCursorIndex());
    const indices = grid.selectedIndices.size ? [...grid.selectedIndices] : isCursorActive ? [grid.getCursorIndex()] : [];
    if (!indices.length) return showNotice(`Select the ${getModalityName()}s to label first.`);
    const seenIndices = indices.filter(grid.isSeen), unseenCount = indices.length - seenIndices.length;
    seenIndices.forEach(index => grid.selectedIndices.delete(index));
    grid.node.focus();
    const result = seenIndices.length && await saveClass(seenIndices.map(index => results.items[index]), className, "browsing", isNewClass);
    if (unseenCount) showNotice(`${result?.message ?? ""} Left out as not yet shown: ${formatCount(unseenCount, getModalityName())}.`);
  }

  async function confirmPredictions() {
    const labels = listConfirmableIndices().map(index => [results.items[index], getCaption(index).prediction]);
    const isWholePage = !grid.selectedIndices.size && grid.listVisibleIndices().every(grid.isSeen);
    if (isConfirming || !labels.length) return;
    isConfirming = true;
    grid.selectedIndices.clear();
    if (await saveLabels(labels, "browsing", {keep_answers: true}) && isWholePage) grid.scrollToNextPage();
    isConfirming = false;
  }

  function selectIndices(indices) {
    grid.selectedIndices.clear();
    indices.forEach(index => grid.selectedIndices.add(index));
    grid.render();
  }

  function focusCombobox() {
    if (!grid.selectedIndices.size && results.items.length) selectIndices([grid.getCursorIndex()]);
    combobox.input.focus();
  }

  const renderToolbar = memoizeRender((message, itemCount, selectedCount, confirmableCount) => {
    setChildren(statusText, message || formatCount(itemCount, getModalityName()) + (selectedCount ? `, ${selectedCount} selected` : ""));
    setChildren(confirmButton, selectedCount ? `Confirm ${confirmableCount} selected ` : `Confirm page of ${confirmableCount} `, createKeyHint("c"));
    confirmButton.disabled = !confirmableCount;
    combobox.input.disabled = clearButton.disabled = similarButton.disabled = !selectedCount;
    selectionTools.classList.toggle("inactive", !selectedCount);
  });
  const keyHandlers = {
    c: confirmPredictions, r: loadResults, "/": focusCombobox, Delete: () => labelWithClass(null),
    a: () => selectIndices(grid.listVisibleIndices()), Escape: () => selectIndices([]),
    e: () => results.items.length && openView("like", results.items[[...grid.selectedIndices][0] ?? grid.getCursorIndex()]),
    f: () => results.items.length && openItem(grid.getCursorIndex()),
  };
  const isSearch = view === "words" || view === "exact", isText = getModalityName() === "text";
  const statusText = createElement("span.muted.grow", {role: "status"}), classButtons = createElement("div.class-bar");
  // Arrow keys fire `change` for every option, so the new screen gives the focus back to the select.
  const viewSelect = createElement("select", {id: "view", "aria-label": "What to show", onchange: () => openView(...JSON.parse(viewSelect.value))});
  const searchInput = createElement("input.grow", {type: "search", placeholder: "Search", "aria-label": "Search", value: isSearch ? query : "", required: true});
  const meaningOption = createElement("option", {value: "words"}, "By meaning");
  const modeSelect = createElement("select", {"aria-label": "Search mode", onchange: () => searchInput.value && searchForm.requestSubmit()},
    meaningOption, createElement("option", {value: "exact", selected: view === "exact"}, isText ? "Exact text" : "File name"));
  const searchForm = createElement("form.row.grow", {onsubmit: event => {
    event.preventDefault();
    openView(modeSelect.value, searchInput.value);
  }}, searchInput, modeSelect);
  const refreshButton = createButton("Refresh", loadResults, "r"), confirmButton = createButton("", confirmPredictions, null, "button.primary");
  const combobox = createClassCombobox("Label the selection ( / )", labelWithClass);
  const similarButton = createButton("Find similar", keyHandlers.e, "e"), clearButton = createButton("Clear", keyHandlers.Delete, "Del");
  const selectionTools = createElement("div.row.selection-tools", {}, combobox, clearButton, similarButton);
  const grid = createGrid({
    getCaption, createCaption, onOpen: openItem,
    onRender: () => renderToolbar(loadMessage, results.items.length, grid.selectedIndices.size, listConfirmableIndices().length),
  });
  const renderClassControls = memoizeRender(() => {
    const createOption = (text, ...filter) => createElement("option", {value: JSON.stringify(filter)}, text);
    setChildren(viewSelect,
      createElement("option", {hidden: true}, "Search results"),
      Object.entries(VIEW_TITLES).map(([name, title]) => createOption(title, name, "")),
      createElement("optgroup", {label: "Predicted as"}, getClassNames().map(name => createOption(name, "class", name))),
      createElement("optgroup", {label: "Labeled as"}, [...getClassNames(), IGNORE].map(name => createOption(`✓ ${name}`, "labeled", name))));
    viewSelect.value = JSON.stringify([view, query]);
    if (viewSelect.selectedIndex < 0) viewSelect.selectedIndex = 0;
    setChildren(classButtons, createClassButtons(labelWithClass));
  });
  return {
    node: createElement("div.browse", {},
      createElement("div.row.browse-filter", {}, viewSelect, searchForm),
      createElement("div.row.browse-actions", {}, statusText, refreshButton, confirmButton),
      grid.node, selectionTools, classButtons),
    focusTarget: grid.node,
    labelWithClass,
    getKeyHandler: key => keyHandlers[key],
    update(state) {
      renderClassControls(getClassSignature());
      meaningOption.disabled = !state.hasTextEncoder;
      if (!state.hasTextEncoder && state.fitVersion) modeSelect.value = "exact";
      // A view that was opened before the first fit has nothing to keep in place.
      if (loadedFitVersion === undefined || (state.fitVersion && loadedFitVersion === 0 && !grid.selectedIndices.size)) loadResults();
      refreshButton.disabled = loadedFitVersion === state.fitVersion;
      grid.render();
    },
  };
}
