// The entry point: routing, undo and the keyboard. A screen is {node, update(state)}, optionally with
// focusTarget, labelWithClass(className), getKeyHandler(key) and handleRevert(itemIds).
import {app, getModalityName, pollState, refreshState, retryFailedActions, sendAction, showNotice} from "./api.js";
import {createBrowseScreen} from "./browse.js";
import {findClassByKey, PREFIX_KEYS} from "./class_keys.js";
import {createClassesScreen} from "./classes.js";
import {setChildren} from "./dom.js";
import {createFinishScreen} from "./finish.js";
import {createAuditScreen, createQueueScreen} from "./item_screens.js";
import {createStartScreen} from "./start.js";
import {renderStatusBars} from "./status_bars.js";
import {viewer} from "./viewer.js";

const SCREEN_FACTORIES = new Map(Object.entries({
  start: createStartScreen, queue: createQueueScreen, browse: createBrowseScreen,
  classes: createClassesScreen, audit: createAuditScreen, finish: createFinishScreen,
}));
const mainElement = document.querySelector("main");
let screen, keyPrefix = "";

function openScreen() {
  const [requestedName, query] = location.hash.slice(1).split("?"), focusedId = document.activeElement.id;
  const defaultName = app.state.classes.length > 1 ? "queue" : "start";
  [app.screenName, app.notice, keyPrefix] = [SCREEN_FACTORIES.has(requestedName) ? requestedName : defaultName, "", ""];
  history.replaceState(null, "", `#${app.screenName}${query ? `?${query}` : ""}`);
  document.body.className = getModalityName();
  screen = SCREEN_FACTORIES.get(app.screenName)(Object.fromEntries(new URLSearchParams(query)));
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${app.screenName}` ? "page" : null;
  setChildren(mainElement, screen.node).scrollTop = 0;
  viewer?.closeViewer();
  document.getElementById("class-dialog").close();
  ((focusedId && mainElement.querySelector(`#${focusedId}`)) || screen.focusTarget || mainElement).focus();
  refreshState();  // for this screen's history
}

app.render = () => {
  if (app.state && !screen) openScreen();
  renderStatusBars();
  screen?.update(app.state);
  viewer?.update();
};

// An answer that failed has no undo step, so undo would remove an earlier one in its place.
async function revertChange(direction) {
  if (app.failedActions.some(action => action.answers)) return showNotice("Retry or discard the unsaved answer first.");
  const currentScreen = screen, result = await sendAction("revert", {direction}, {summary: direction});
  if (result && screen === currentScreen) screen.handleRevert?.(result.items);
}

function findKeyHandler(key) {
  const target = viewer ?? screen, prefix = keyPrefix, className = findClassByKey(prefix + key);
  keyPrefix = "";
  if (className && target.labelWithClass) return () => target.labelWithClass(className);
  if (prefix) return () => showNotice(`No class has the key ${prefix}${key}.`);
  if (PREFIX_KEYS.includes(key) && findClassByKey(`${key}1`)) return () => showNotice(`Press the second key after ${keyPrefix = key}`);
  if (key === "u" || key === "y") return () => revertChange(key === "u" ? "undo" : "redo");
  if (key === "r" && app.failedActions.some(action => action.canRetry)) return retryFailedActions;
  return target.getKeyHandler?.(key === "Backspace" ? "Delete" : key);
}

addEventListener("keydown", event => {
  const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;  // for Caps Lock
  const isHandledByTarget = event.target.closest("input, select, #class-dialog") || (key === "Enter" && event.target.closest("a, button, summary"));
  if (event.repeat && key === "Enter") event.preventDefault();  // a held Enter would click a button many times
  if (!screen || isHandledByTarget || event.defaultPrevented || event.altKey || key === "Shift") return;
  if (event.repeat && !key.startsWith("Arrow")) return;
  const hasModifier = event.ctrlKey || event.metaKey;
  const handler = hasModifier ? key === "z" && (() => revertChange(event.shiftKey ? "redo" : "undo")) : findKeyHandler(key);
  if (!handler) return;
  event.preventDefault();
  handler();
});
for (const direction of ["undo", "redo"]) document.getElementById(direction).onclick = () => revertChange(direction);
// If a click focused a button, the Enter that accepts a prediction would click that button again.
addEventListener("mousedown", event => {
  keyPrefix = "";
  if (event.target.closest(":is(footer, .item-screen, .browse, .viewer) button")) event.preventDefault();
});
// The second click of a double click would act on whatever the first one brought under the pointer.
addEventListener("click", event => {
  if (event.detail < 2 || event.target.closest("input, .repeatable")) return;
  event.preventDefault();
  event.stopPropagation();
}, {capture: true});
addEventListener("hashchange", () => { screen = null; app.render(); });
addEventListener("beforeunload", event => [...app.pendingActions, ...app.failedActions].some(action => action.answers) && event.preventDefault());
pollState();
