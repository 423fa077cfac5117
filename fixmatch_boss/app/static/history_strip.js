// The last answers of this tab and screen, newest first. Each can be reopened and changed.
import {createAnswerChip, getAnswer} from "./answers.js";
import {app, getModalityName, getOrigin} from "./api.js";
import {getClassSignature} from "./class_keys.js";
import {createElement, createHiddenText, createKeyHint, memoizeRender, renderKeepingFocus, setChildren} from "./dom.js";
import {createPreview} from "./previews.js";
import {openViewer} from "./viewer.js";

export function createHistoryStrip(isAudit) {
  const list = createElement("div.history-list");
  let itemIds = [], previews = new Map();

  const openEntry = index =>
    itemIds.length && openViewer(itemIds, index, {isAudit, selection: "active_learning", closesOnAnswer: true});

  function createEntry([itemId, answer], index) {
    const button = createElement("button.history-entry", {id: `history-${itemId}`, onclick: () => openEntry(index)},
      createHiddenText(`Change answer ${index + 1}:`), previews.get(itemId), createAnswerChip(answer, !isAudit));
    button.dataset.itemId = itemId;
    return button;
  }

  const render = memoizeRender(entries => renderKeepingFocus(list, () => {
    itemIds = entries.map(([itemId]) => itemId);
    previews = new Map(itemIds.map(itemId => [itemId, previews.get(itemId) ?? createPreview(itemId)]));
    setChildren(list, entries.map(createEntry),
      !entries.length && createElement("p.muted", {}, `Each ${getModalityName()} that you answer appears here.`));
  }));
  return {
    node: createElement("section.history", {"aria-label": "Last answers"},
      createElement("h2.muted", {}, "Last answers ", createKeyHint("h")), list),
    openEntry,
    update({history, origin}) {
      const unsavedActions = [...app.failedActions, ...app.pendingActions].filter(action => action.origin === getOrigin());
      const unsavedIds = unsavedActions.flatMap(action => [...action.answers?.keys() ?? []]).reverse();
      const recentIds = new Set([...unsavedIds, ...origin === getOrigin() ? history.items : []]);
      render([...recentIds].map(itemId => [itemId, getAnswer(itemId, isAudit)]).filter(([, answer]) => answer), getClassSignature());
    },
  };
}
