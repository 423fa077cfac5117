// The screens that show one item at a time, with a key for each answer: the queue and the blind audit.
import {createAcceptancePanel} from "./acceptance.js";
import {getAnswer, saveAuditAnswer, saveClass, saveSkip, SKIPPED} from "./answers.js";
import {app, fetchJson, getClassNames, getModalityName, getOrigin, sendAction, showNotice} from "./api.js";
import {createClassCombobox} from "./class_combobox.js";
import {createClassButton, createClassButtons, createClassChip, getClassSignature} from "./class_keys.js";
import {createButton, createElement, createKeyHint, formatCount, formatPercent, memoizeRender, setChildren} from "./dom.js";
import {createHistoryStrip} from "./history_strip.js";
import {createPreview, requirePainted} from "./previews.js";
import {openViewer} from "./viewer.js";

const PRELOAD_COUNT = 4, MAX_CACHED_PREVIEWS = 24;
const REACTION_TIME_MS = 700;  // a key this soon after an unexpected change was meant for the previous item
const MAX_CLASSES_WITHOUT_SUGGESTIONS = 12, SUGGESTION_COUNT = 3;

function createItemScreen({isAudit, listUpcoming, saveAnswer, createEmptyMessage, extraPanel}) {
  const stage = createElement("div.stage"), caption = createElement("span.muted.grow");
  const suggestions = createElement("div.suggestions"), classButtons = createElement("div.class-list");
  const strip = createHistoryStrip(isAudit), previews = new Map(), shownItems = new Map();
  // An item keeps the predictions that it was first shown with, so that a refit never changes what Enter does.
  let currentItem = null, inputBlockedUntil = 0, restoredFailures = new Set();

  function getPreview(itemId) {
    const onPaint = () => itemId === currentItem?.id && (stage.dataset.item = itemId);
    const preview = previews.get(itemId) ?? createPreview(itemId, "large", onPaint);
    previews.delete(itemId);  // a Map keeps insertion order, so the least recently used comes first
    previews.set(itemId, preview);
    if (previews.size > MAX_CACHED_PREVIEWS) previews.delete(previews.keys().next().value);
    return preview;
  }

  function canAnswer() {
    const isChanging = performance.now() < inputBlockedUntil || app.pendingActions.some(({name}) => name === "revert");
    if (currentItem && isChanging) showNotice(`No answer was recorded, since the ${getModalityName()} had just changed.`);
    return currentItem && !isChanging;
  }

  function labelWithClass(className, isNewClass) {
    if (canAnswer() && requirePainted(previews.get(currentItem.id))) saveAnswer(currentItem.id, className, isNewClass);
    if (document.activeElement === combobox.input) document.querySelector("main").focus();
  }

  // An item that cannot be loaded can still be skipped.
  function skipItem() {
    if (canAnswer() && (stage.querySelector(".missing") || requirePainted(previews.get(currentItem.id)))) saveAnswer(currentItem.id, SKIPPED);
  }

  const listPredictions = () => (getClassNames().includes(currentItem?.ranking[0]) ? currentItem.ranking : []);
  const acceptPrediction = () => listPredictions().length && labelWithClass(listPredictions()[0]);
  const enlargeItem = () => currentItem && openViewer([currentItem.id], 0, {isAudit, selection: "active_learning", closesOnAnswer: true});
  const combobox = createClassCombobox("Type a class ( / )", labelWithClass);
  const acceptButton = createElement("button.primary.class-button", {id: "accept", hidden: isAudit, onclick: acceptPrediction});

  const renderItem = memoizeRender(itemId => {
    stage.dataset.item = "";
    combobox.clearInput();
    if (itemId === null) return setChildren(stage, createEmptyMessage(app.state));
    const preview = Object.assign(getPreview(itemId), {onclick: getModalityName() === "image" ? enlargeItem : null});
    if (getModalityName() === "text") Object.assign(preview, {tabIndex: 0, role: "group", ariaLabel: "The text"});
    setChildren(stage, preview);
    preview.retryLoad?.();
    preview.markWhenPainted();
  });
  const renderPredictions = memoizeRender((predictions, confidence, isFamiliar) => {
    acceptButton.disabled = !predictions.length;
    setChildren(acceptButton, predictions.length ? [
      createClassChip(predictions[0]), createElement("span", {}, isFamiliar ? formatPercent(confidence) : "unfamiliar"), createKeyHint("Enter"),
    ] : "No prediction");
    const alternatives = predictions.slice(1, 1 + SUGGESTION_COUNT).filter(name => getClassNames().includes(name));
    suggestions.hidden = isAudit || getClassNames().length <= MAX_CLASSES_WITHOUT_SUGGESTIONS;
    setChildren(suggestions, alternatives.map(name => createClassButton(name, labelWithClass)));
  });
  const renderClasses = memoizeRender(() => setChildren(classButtons, createClassButtons(labelWithClass)));
  const isOpen = itemId => (getAnswer(itemId, isAudit)?.status ?? "failed") === "failed" && !(itemId in app.state.labels);

  // Returns the item to show: one whose save has just failed, else the current one, else the next.
  function selectItem(upcomingItems) {
    const failures = app.failedActions.filter(action => action.origin === getOrigin() && action.answers);
    const failedItems = actions => actions.map(({answers}) => shownItems.get([...answers.keys()][0])).filter(item => item && isOpen(item.id));
    const [justFailed] = failedItems(failures.filter(action => !restoredFailures.has(action)));
    restoredFailures = new Set(failures);
    const next = justFailed ?? (currentItem && isOpen(currentItem.id) ? currentItem : failedItems(failures)[0] ?? upcomingItems[0] ?? null);
    const isExpected = !currentItem || getAnswer(currentItem.id, isAudit)?.status === "pending";
    if (next !== currentItem && !isExpected) inputBlockedUntil = performance.now() + REACTION_TIME_MS;
    return next;
  }

  function update(state) {
    const upcomingItems = listUpcoming(state).filter(item => isOpen(item.id));
    currentItem = selectItem(upcomingItems);
    if (currentItem && !currentItem.ranking.length) currentItem = upcomingItems.find(({id}) => id === currentItem.id) ?? currentItem;
    if (currentItem) shownItems.set(currentItem.id, currentItem);
    renderItem(currentItem?.id ?? null, currentItem ? null : createEmptyMessage(state).textContent);
    upcomingItems.slice(0, PRELOAD_COUNT).forEach(item => getPreview(item.id));
    if (currentItem) getPreview(currentItem.id);
    renderPredictions(listPredictions(), currentItem?.confidence, currentItem?.isFamiliar, getClassSignature());
    renderClasses(getClassSignature());
    setChildren(caption, isAudit ? formatAuditCaption(state) : currentItem?.name);
    stage.classList.toggle("failed", Boolean(currentItem) && getAnswer(currentItem.id, isAudit)?.status === "failed");
    strip.update(state);
    extraPanel?.update(state);
  }

  const keyHandlers = {Enter: acceptPrediction, s: skipItem, f: enlargeItem, h: () => strip.openEntry(0), "/": () => combobox.input.focus()};
  return {
    node: createElement(isAudit ? "div.item-screen.audit" : "div.item-screen", {},
      createElement("div.item", {}, stage,
        createElement("div.row.item-tools", {}, caption, createButton("Enlarge", enlargeItem, "f"), createButton("Skip", skipItem, "s"))),
      createElement("section.answers", {"aria-label": "Answers"}, acceptButton, suggestions, combobox, classButtons),
      extraPanel?.node, strip.node),
    update, labelWithClass,
    getKeyHandler: key => keyHandlers[key],
    async handleRevert([itemId]) {
      if (itemId === undefined || !isOpen(itemId)) return;
      if (!shownItems.has(itemId)) {  // it was answered before a reload
        inputBlockedUntil = performance.now() + REACTION_TIME_MS;
        shownItems.set(itemId, isAudit ? {id: itemId, ranking: []} : await fetchJson(`items/${itemId}`).catch(() => null));
      }
      currentItem = shownItems.get(itemId);
      app.render();
    },
  };
}

const createMessage = (...children) => createElement("div.empty-message", {}, ...children.map(child => child && createElement("p", {}, child)));
const formatLoadingMessage = state =>
  (state.encodedCount < state.itemCount || !state.fitVersion ? `The ${getModalityName()}s are being encoded.` : null);
const formatAuditCaption = state => `${formatCount(state.auditAnswerCount, "answer")} on a random sample, with the predictions hidden`;

function createEmptyQueueMessage(state) {
  const skippedCount = state.skippedItems.length, isSelecting = state.isFitting || app.pendingActions.length > 0;
  if (formatLoadingMessage(state) || isSelecting) return createMessage(formatLoadingMessage(state) ?? "Selecting the next items.");
  if (!skippedCount) return createMessage("The queue is empty.");
  return createMessage(`You skipped ${formatCount(skippedCount, getModalityName())}.`,
    createButton("Return them to the queue", () => sendAction("restore-skipped"), null, "button.primary"));
}

export const createQueueScreen = () => createItemScreen({
  isAudit: false,
  listUpcoming: state => state.queue,
  saveAnswer: (itemId, className, isNewClass) =>
    (className === SKIPPED ? saveSkip(itemId) : saveClass([itemId], className, "active_learning", isNewClass)),
  createEmptyMessage: createEmptyQueueMessage,
});

export const createAuditScreen = () => createItemScreen({
  isAudit: true,
  listUpcoming: state => state.auditQueue.map(id => ({id, ranking: []})),
  saveAnswer: saveAuditAnswer,
  createEmptyMessage: state =>
    createMessage(formatLoadingMessage(state) ?? (app.pendingActions.length ? "Saving." : "Every item has a label or an audit answer.")),
  extraPanel: createAcceptancePanel(),
});
