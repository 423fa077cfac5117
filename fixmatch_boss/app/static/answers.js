// What the user has said about items: saving it, and showing it while it is pending, saved or failed.
import {app, getModalityName, sendAction} from "./api.js";
import {createClassChip} from "./class_keys.js";
import {createElement, formatCount} from "./dom.js";

export const SKIPPED = "";

// `labels` has [item id, class name] pairs, where null removes a label. `options` are those of `Project.set_labels`.
export const saveLabels = (labels, selection, options = {}) => sendAction("label", {labels, selection, ...options}, {
  summary: labels.length === 1 ? `the label ${labels[0][1] ?? "removal"}` : `labels for ${formatCount(labels.length, getModalityName())}`,
  answers: new Map(labels), isAudit: false,
  isSaved: state => labels.every(([itemId, className]) => (state.labels[itemId] ?? null) === className),
});

export const saveClass = (itemIds, className, selection, isNewClass) =>
  saveLabels(itemIds.map(itemId => [itemId, className]), selection, isNewClass ? {new_class: className} : {});

export const saveAuditAnswer = (itemId, answer, isNewClass) =>
  sendAction("answer", {item: itemId, answer, new_class: isNewClass ? answer : null}, {
    summary: `the audit answer ${answer || "skip"}`, answers: new Map([[itemId, answer]]), isAudit: true,
    isSaved: state => state.auditAnswers[itemId] === answer,
  });

export const saveSkip = itemId => sendAction("skip", {item: itemId}, {
  summary: "a skip", answers: new Map([[itemId, SKIPPED]]), isAudit: false,
  isSaved: state => state.skippedItems.includes(itemId),
});

// Returns {className, status, isAudit}, or null. The audit shows no training label, which could bias an answer.
export function getAnswer(itemId, isAudit = false) {
  for (const [status, actions] of [["pending", app.pendingActions], ["failed", app.failedActions]]) {
    const action = actions.findLast(candidate => candidate.isAudit === isAudit && candidate.answers.has(itemId));
    if (action) return {className: action.answers.get(itemId), status, isAudit};
  }
  const {labels, auditAnswers, skippedItems} = app.state, status = "saved";
  if (!isAudit && itemId in labels) return {className: labels[itemId], status, isAudit};
  if (itemId in auditAnswers) return {className: auditAnswers[itemId], status, isAudit: true};
  return !isAudit && skippedItems.includes(itemId) ? {className: SKIPPED, status, isAudit} : null;
}

export function formatAnswer({className, status, isAudit}, showsSource = true) {
  const text = className === null ? "no label" : className || "skipped";
  return `${status === "failed" ? "Not saved: " : ""}${isAudit && showsSource ? "audit: " : ""}${text}`;
}

export function createAnswerChip(answer, showsSource = true) {
  const chip = createClassChip(answer.className, formatAnswer(answer, showsSource));
  chip.classList.add("answer", answer.status);
  if (answer.status === "saved" && answer.className) chip.append(createElement("span.check", {"aria-hidden": true}));
  return chip;
}
