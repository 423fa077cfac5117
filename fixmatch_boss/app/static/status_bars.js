// The header and the footer: the model's quality, what the last action did, and what was not saved.
import {app, discardFailedActions, getModalityName, getOrigin, retryFailedActions} from "./api.js";
import {createButton, createElement, formatCount, formatPercent, memoizeRender, renderKeepingFocus, setChildren} from "./dom.js";

const getElement = id => document.getElementById(id);
const setText = (id, text) => getElement(id).textContent === text || setChildren(getElement(id), text);

function listQualityLines({quality, modelStatus, unreadableCount, missingNames, similarNames, suspectCount}) {
  return [
    ...quality?.lines ?? [modelStatus],
    quality?.isStable ? "The predictions have converged: the last 20 labels changed under 1% of them."
      : quality?.recentChange && `The last 20 labels changed ${formatPercent(quality.recentChange)} of the predictions.`,
    unreadableCount && `${formatCount(unreadableCount, getModalityName())} missing, empty or unreadable.`,
    missingNames.length && `${formatCount(missingNames.length, "labeled file")} deleted or edited, such as ${missingNames[0]}.`,
    (similarNames.length || suspectCount) && "See the warnings in Classes.",
  ].filter(Boolean);
}

const renderErrors = memoizeRender((failures, message) => renderKeepingFocus(getElement("error"), () => {
  const lines = failures.map(([summary, reason]) => `Not saved${summary ? `: ${summary}` : ""}. ${reason}`);
  setChildren(getElement("error"), createElement("span.grow", {}, [...new Set([...lines, message])].join(" ")),
    failures.some(([, , canRetry]) => canRetry) && createButton("Retry", retryFailedActions, "r"),
    failures.length > 0 && createButton("Discard", discardFailedActions));
  getElement("error").hidden = !failures.length && !message;
}));
const renderQuality = memoizeRender(lines => {
  setText("quality-line", lines.join(" "));
  setChildren(getElement("quality-details"), lines.map(line => createElement("p", {}, line)));
});

export function renderStatusBars() {
  const {state, failedActions, pendingActions} = app;
  renderErrors(failedActions.map(({summary, reason, canRetry}) => [summary, reason, canRetry]), app.connectionError || state?.error || "");
  if (!state) return;
  const isEncoding = state.encodedCount < state.itemCount;
  const activity = isEncoding ? `Encoding ${state.encodedCount.toLocaleString()} of ${state.itemCount.toLocaleString()}` : state.isFitting ? "Refitting" : "";
  document.title = `${state.title} · Label`;
  setText("title", state.title);
  setText("notice", app.notice);
  setText("saved", pendingActions.length ? "Saving…" : `${formatCount(Object.keys(state.labels).length, "label")} saved`);
  setChildren(getElement("activity"), activity).hidden = !activity;
  renderQuality(listQualityLines(state));
  getElement("quality").classList.toggle("doubtful", state.quality?.doubtful_reasons.length > 0);
  for (const direction of ["undo", "redo"]) {
    const description = state.origin === getOrigin() && state.history[direction];
    Object.assign(getElement(direction), {ariaDisabled: !description, title: description || ""});
  }
}
