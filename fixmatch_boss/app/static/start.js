// The Start screen: enter class names, or label groups of representative items.
import {createAnswerChip, formatAnswer, getAnswer, saveClass, saveLabels} from "./answers.js";
import {app, getModalityName, sendAction} from "./api.js";
import {createClassCombobox} from "./class_combobox.js";
import {openClassDialog} from "./class_dialog.js";
import {createClassButton, getClassSignature} from "./class_keys.js";
import {
  createElement, createHiddenText, createKeyHint, formatCount, formatPercent, memoizeRender, renderKeepingFocus, setChildren,
} from "./dom.js";
import {createNameWarnings} from "./name_warnings.js";
import {createPreview, isPainted, requirePainted} from "./previews.js";
import {openViewer} from "./viewer.js";

const SELECTION = "active_learning";

// Naming a group labels its selected tiles, and clears the labels of those that the user has deselected.
function createGroupCard({items: itemIds, fraction}, groupIndex, focusNextGroup) {
  const firstLabel = itemIds.map(itemId => app.state.labels[itemId]).find(Boolean);
  const selectedIds = new Set(firstLabel ? itemIds.filter(itemId => app.state.labels[itemId] === firstLabel) : itemIds.slice(0, 1));
  const deselectedIds = new Set();

  function excludeFromGroup(itemId) {
    selectedIds.delete(itemId);
    deselectedIds.delete(itemId);
    app.render();
  }

  function toggleSelection(itemId) {
    if (selectedIds.delete(itemId)) deselectedIds.add(itemId);
    else deselectedIds.delete(itemId), selectedIds.add(itemId);
    app.render();
  }

  function createTile(itemId, index) {
    const preview = createPreview(itemId), caption = createElement("span.grow"), description = createHiddenText("");
    const enlargeTile = () => openViewer(itemIds, index, {selection: SELECTION, onAnswer: excludeFromGroup});
    const button = createElement("button.thumbnail", {tabIndex: index ? -1 : 0, onclick: event => {
      toggleSelection(itemId);
      if (event.detail) combobox.input.focus({preventScroll: true});  // after a click, typing names the group
    }}, description, preview);
    const enlargeButton = createElement("button.enlarge", {tabIndex: -1, "aria-label": "Enlarge", onclick: enlargeTile});
    const node = createElement("div.member", {}, button, createElement("div.caption", {}, caption, enlargeButton));
    node.dataset.itemId = itemId;

    function labelWithClass(className) {
      if (!requirePainted(preview)) return;
      excludeFromGroup(itemId);
      saveClass([itemId], className, SELECTION);
    }

    const render = memoizeRender((answer, isSelected) => {
      button.ariaPressed = isSelected;
      setChildren(description, `Item ${index + 1} of group ${groupIndex + 1}, ${answer ? formatAnswer(answer) : "no label"}`);
      setChildren(caption, answer && createAnswerChip(answer));
    });
    const keyHandlers = {
      ArrowLeft: () => tiles[index - 1]?.button.focus(), ArrowRight: () => tiles[index + 1]?.button.focus(),
      f: enlargeTile, Delete: () => labelWithClass(null), "/": () => combobox.input.focus(),
    };
    const update = () => render(getAnswer(itemId), selectedIds.has(itemId), getClassSignature());
    return {itemId, node, button, preview, keyHandlers, labelWithClass, update};
  }

  function nameGroup(className, isNewClass) {
    const selectedTiles = tiles.filter(tile => selectedIds.has(tile.itemId));
    if (selectedTiles.length && !selectedTiles.some(tile => isPainted(tile.preview))) return requirePainted(null);
    const labels = [
      ...selectedTiles.filter(tile => isPainted(tile.preview)).map(tile => [tile.itemId, className]),
      ...[...deselectedIds].filter(itemId => getAnswer(itemId)).map(itemId => [itemId, null]),
    ];
    deselectedIds.clear();
    if (labels.length) saveLabels(labels, SELECTION, isNewClass ? {new_class: className} : {});
    else sendAction("add-classes", {names: isNewClass ? [className] : []});
    focusNextGroup();
  }

  const tiles = itemIds.map(createTile), combobox = createClassCombobox(`Name group ${groupIndex + 1}`, nameGroup);
  return {
    node: createElement("section.card", {}, createElement("div.members", {}, tiles.map(tile => tile.node)),
      createElement("div.row", {}, combobox, createElement("span.muted", {}, `${formatPercent(fraction)} of the pool`))),
    tiles, combobox,
  };
}

export function createStartScreen() {
  const namesInput = createElement("input.grow", {
    placeholder: getModalityName() === "text" ? "billing, delivery, returns" : "cat, dog, bird",
    "aria-label": "Class names, with commas", required: true,
  });
  const groupList = createElement("div.groups"), progressText = createElement("p.muted"), review = createElement("div.class-review");
  const nameWarnings = createNameWarnings(), createQueueLink = () => createElement("a.button", {href: "#queue"}, "Go to the queue");
  const finalLink = createQueueLink();
  let cards = [];

  async function addClasses(event) {
    event.preventDefault();
    const names = namesInput.value.split(/[,，、]/).map(name => name.trim()).filter(Boolean);
    if (await sendAction("add-classes", {names})) namesInput.value = "";
  }

  const renderGroups = memoizeRender(groups => {
    cards = groups.map((group, index) => createGroupCard(group, index, () => (cards[index + 1]?.combobox.input ?? finalLink).focus()));
    setChildren(groupList, cards.map(card => card.node));
  });
  const renderReview = memoizeRender((signature, similarNames) => renderKeepingFocus(review, () => {
    const createReviewButton = ([name, keyIndex]) => {
      const button = createClassButton(name, () => openClassDialog(app.state.classes.find(entry => entry.name === name)));
      button.classList.toggle("warning", similarNames.some(({names}) => names.includes(name)));
      return Object.assign(button, {id: `review-${keyIndex}`, title: `Edit ${name}`});
    };
    setChildren(review, signature.length > 0 && [
      createElement("div.row.class-chips", {}, signature.map(createReviewButton)),
      createElement("div.row", {}, createElement("span.muted.grow", {}, "Check the spelling. Select a class to rename or remove it."),
        signature.length > 1 && createQueueLink()),
    ]);
  }));
  const findFocusedTile = () => cards.flatMap(card => card.tiles).find(tile => tile.node.contains(document.activeElement));
  return {
    node: createElement("div.page.wide", {},
      createElement("section.card", {}, createElement("h2", {}, "Enter your class names"),
        createElement("form.row", {onsubmit: addClasses}, namesInput, createElement("button.primary", {}, "Add classes")), review),
      nameWarnings.node,
      createElement("h2", {}, `Or name these groups of representative ${getModalityName()}s`),
      createElement("p.muted", {}, "A name labels the outlined tiles, so select those that belong together. ",
        createElement("span.shortcuts", {}, "On one tile, ", createKeyHint("Space"), " selects, a class key labels, ",
          createKeyHint("Del"), " clears and ", createKeyHint("f"), " enlarges.")),
      progressText, groupList, finalLink),
    focusTarget: app.state.classes.length ? null : namesInput,
    labelWithClass: className => findFocusedTile()?.labelWithClass(className),
    getKeyHandler: key => findFocusedTile()?.keyHandlers[key],
    update(state) {
      renderGroups(state.groups);
      renderReview(getClassSignature(), state.similarNames);
      nameWarnings.update(state);
      setChildren(progressText, !state.groups.length && `Finding groups: ${formatCount(state.encodedCount, getModalityName())} encoded so far.`);
      cards.forEach(card => card.tiles.forEach(tile => tile.update()));
    },
  };
}
