// The viewer: one item at full size, with zoom, its prediction, the class keys, and next and previous.
import {createAnswerChip, getAnswer, saveAuditAnswer, saveClass} from "./answers.js";
import {app, fetchJson, getClassNames, getModalityName} from "./api.js";
import {createClassCombobox} from "./class_combobox.js";
import {createClassButtons, createClassChip, getClassSignature} from "./class_keys.js";
import {createButton, createElement, formatPercent, memoizeRender, setChildren} from "./dom.js";
import {createPreview, requirePainted} from "./previews.js";

const ZOOM_LEVELS = [1, 2, 4, 8];
const REPEATABLE = "button.repeatable";  // both clicks of a double click count
const dialog = document.getElementById("viewer");
export let viewer = null;  // while it is open, it takes the keys in place of the screen

// Opens `itemIds[index]`. `options` may have isAudit, selection (as in `saveLabels`), closesOnAnswer,
// onAnswer(itemId), and onNavigate(index), whose index is null on closing.
export function openViewer(itemIds, index, {isAudit = false, selection = "browsing", closesOnAnswer, onAnswer, onNavigate} = {}) {
  const frame = createElement("div.viewer-frame", {tabIndex: 0, role: "group", "aria-label": `The ${getModalityName()}`});
  const heading = createElement("h2"), facts = createElement("dl.facts"), classButtons = createElement("div.class-list");
  const status = createElement("p.muted", {role: "status"}), isImage = getModalityName() === "image";
  let preview, item, zoomIndex = 0;

  function setZoom(newIndex, x = 0.5, y = 0.5) {
    zoomIndex = Math.max(0, Math.min(ZOOM_LEVELS.length - 1, newIndex));
    preview.style.width = preview.style.height = `${100 * ZOOM_LEVELS[zoomIndex]}%`;
    frame.scrollTo(x * (frame.scrollWidth - frame.clientWidth), y * (frame.scrollHeight - frame.clientHeight));
    frame.dataset.zoom = ZOOM_LEVELS[zoomIndex];
  }

  async function showItem(newIndex) {
    if (!(newIndex in itemIds)) return;
    const itemId = itemIds[index = newIndex];
    setChildren(frame, preview = createPreview(itemId, "large"));
    if (isImage) setZoom(0);
    [item, previousButton.disabled, nextButton.disabled] = [null, index === 0, index === itemIds.length - 1];
    if (!dialog.contains(document.activeElement) || document.activeElement.disabled) frame.focus();
    onNavigate?.(index);
    update();
    const loadedItem = await fetchJson(`items/${itemId}`).catch(() => null);
    if (itemId === itemIds[index]) item = loadedItem;
    update();
  }

  function labelWithClass(className, isNewClass) {
    if (!requirePainted(preview) || (isAudit && className === null)) return;
    if (isAudit) saveAuditAnswer(itemIds[index], className, isNewClass);
    else saveClass([itemIds[index]], className, selection, isNewClass);
    onAnswer?.(itemIds[index]);
    if (closesOnAnswer) closeViewer();
    else frame.focus();
  }

  const renderFacts = memoizeRender((answer, shownItem, position) => {
    const createFact = (name, ...value) => [createElement("dt", {}, name), createElement("dd", {}, ...value)];
    const prediction = !isAudit && getClassNames().includes(shownItem?.ranking[0]) && shownItem.ranking[0];
    setChildren(heading, shownItem?.name ?? "Loading…");
    setChildren(facts,
      itemIds.length > 1 && createFact("Position", `${(position + 1).toLocaleString()} of ${itemIds.length.toLocaleString()}`),
      createFact("Your answer", answer ? createAnswerChip(answer, !isAudit) : "none"),
      prediction && createFact("Prediction", createClassChip(prediction),
        ` ${formatPercent(shownItem.confidence)}${shownItem.isFamiliar ? "" : ", but unfamiliar"}`),
      !isAudit && (shownItem?.cells ?? []).flatMap((cell, column) => createFact(app.state.columns[column], cell)));
  });
  const renderClasses = memoizeRender(() => setChildren(classButtons, createClassButtons(labelWithClass)));

  function update() {
    const failure = app.failedActions.at(-1);
    renderFacts(getAnswer(itemIds[index], isAudit), item, index, getClassSignature());
    renderClasses(getClassSignature());
    setChildren(status, failure ? `Not saved. ${failure.reason}` : app.notice);
  }

  function closeViewer() {
    if (viewer !== controller) return;
    viewer = null;
    dialog.close();
    setChildren(dialog);
    onNavigate?.(null);
  }

  frame.onclick = event => {
    const bounds = frame.getBoundingClientRect();
    if (isImage) setZoom(zoomIndex ? 0 : 2, (event.clientX - bounds.left) / bounds.width, (event.clientY - bounds.top) / bounds.height);
  };
  const keyHandlers = {
    ArrowLeft: () => showItem(index - 1), ArrowRight: () => showItem(index + 1), Escape: closeViewer, f: closeViewer,
    "+": () => isImage && setZoom(zoomIndex + 1), "-": () => isImage && setZoom(zoomIndex - 1),
    "/": () => combobox.input.focus(), Delete: () => labelWithClass(null),
  };
  const previousButton = createButton("Previous", keyHandlers.ArrowLeft, "←", REPEATABLE);
  const nextButton = createButton("Next", keyHandlers.ArrowRight, "→", REPEATABLE);
  const combobox = createClassCombobox("Type a class ( / )", labelWithClass);
  const controller = {
    update, labelWithClass, closeViewer,
    // While the image is enlarged, the arrow keys pan it.
    getKeyHandler: key => (zoomIndex && key.startsWith("Arrow") ? null : keyHandlers[key === "=" ? "+" : key]),
  };
  setChildren(dialog, createElement("div.viewer", {tabIndex: -1},
    createElement("div.row.viewer-header", {}, heading, createButton("Close", closeViewer, "Esc")),
    frame,
    createElement("div.viewer-panel", {}, facts, combobox, classButtons, !isAudit && createButton("Clear the label", keyHandlers.Delete, "Del")),
    createElement("div.row.viewer-footer", {}, itemIds.length > 1 && [previousButton, nextButton],
      isImage && [createButton("Zoom in", keyHandlers["+"], "+", REPEATABLE), createButton("Zoom out", keyHandlers["-"], "-", REPEATABLE)], status)));
  dialog.oncancel = closeViewer;
  viewer = controller;
  dialog.showModal();
  frame.focus();
  showItem(index);
}
