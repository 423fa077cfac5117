// The server state and the actions that change it. Actions are sent in order, and none is shown as
// saved until the server has written it to disk.

export const app = {
  state: null, screenName: "", notice: "", connectionError: "", pendingActions: [], failedActions: [], render() {},
};
const DISCONNECTED_MESSAGE = "The app has stopped. Start it again, and open the address that it prints.";
const POLL_INTERVAL_MS = 200, FITTING_POLL_INTERVAL_MS = 60, RETRY_INTERVAL_MS = 1000, REQUEST_TIMEOUT_MS = 30_000;
// A duplicated tab inherits sessionStorage, so only a reload keeps the id, and with it the undo history.
if (performance.getEntriesByType("navigation")[0]?.type !== "reload") delete sessionStorage.tabId;
const TAB_ID = (sessionStorage.tabId ??= Math.random().toString(36).slice(2));
let lastRequest = Promise.resolve();

export const getOrigin = () => `${TAB_ID}-${app.screenName}`;
export const getClassNames = () => app.state.classes.map(entry => entry.name);
export const getModalityName = () => app.state.modality;

export function showNotice(message) {
  app.notice = message;
  app.render();
}

// GETs `path`, or POSTs `body` to it as JSON. A thrown Error has a message for the user, and `isDisconnected`.
export async function fetchJson(path, body) {
  const options = body ? {
    method: "POST", headers: {"Content-Type": "application/json"}, body: JSON.stringify(body),
    signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS),
  } : {};
  const response = await fetch(path, options).catch(() => null);
  if (!response || response.status === 403) throw Object.assign(new Error(DISCONNECTED_MESSAGE), {isDisconnected: true});
  const payload = await response.json().catch(() => null);
  if (!response.ok || !payload) throw new Error(payload?.error ?? `HTTP error ${response.status}.`);
  return payload;
}

// Returns a function of a key, which loads `path` whenever the key changes and passes the result to `onLoad`.
export function createLoader(path, onLoad) {
  let requestedKey;
  return async function loadIfChanged(key) {
    if (key === requestedKey) return;
    requestedKey = key;
    const result = await fetchJson(path).catch(() => null);
    if (key !== requestedKey) return;
    if (result) return onLoad(result);
    setTimeout(() => { requestedKey = undefined; app.render(); }, RETRY_INTERVAL_MS);
  };
}

// Responses can arrive out of order, so an older state is dropped.
function updateState(state) {
  if (!("version" in state) || state.version < app.state?.version || state.fitVersion < app.state?.fitVersion) return;
  app.state = state;
  // The server may have saved an action whose response was lost.
  app.failedActions = app.failedActions.filter(action => !action.isSaved?.(state));
}

// Resolves to the server's {message, items}, or to null if nothing was saved. `details` may have:
//   summary: what the action does, for the message if it fails
//   answers, isAudit: a Map from item id to class name, which is shown until the action is saved
//   isSaved(state): whether a state includes the action
export function sendAction(name, body = {}, details = {}) {
  const action = {origin: getOrigin(), ...details, name, body};
  app.failedActions = app.failedActions.filter(failed => !isSuperseded(failed, action));
  app.pendingActions.push(action);
  app.render();
  lastRequest = lastRequest.then(async () => {
    try {
      const state = await fetchJson(`do/${name}?origin=${action.origin}`, body);
      updateState(state);
      app.notice = state.result.message;
      return state.result;
    } catch (error) {
      const reason = error.isDisconnected ? "The app did not respond." : error.message;
      const canRetry = name !== "revert" && (Boolean(action.answers) || error.isDisconnected);
      // A retry must not overwrite what the user has since said about the same items.
      const failed = {...action, reason, canRetry}, laterActions = app.pendingActions.slice(1);
      if (!failed.answers || !laterActions.some(later => isSuperseded(failed, later))) app.failedActions.push(failed);
      app.notice = "";
      return null;
    } finally {
      app.pendingActions.shift();
      app.render();
    }
  });
  return lastRequest;
}

// A failed answer lasts until all of its items are answered again. Any other failure lasts until the next action.
function isSuperseded(failed, action) {
  if (!failed.answers) return !failed.canRetry || failed.body === action.body;
  return failed.isAudit === action.isAudit && [...failed.answers.keys()].every(itemId => action.answers?.has(itemId));
}

export const retryFailedActions = () =>
  app.failedActions.filter(action => action.canRetry).forEach(action => sendAction(action.name, action.body, action));

export function discardFailedActions() {
  app.failedActions = [];
  app.render();
}

export async function refreshState() {
  const [previousState, hadError] = [app.state, app.connectionError];
  try {
    updateState(await fetchJson(`state?stamp=${app.state?.stamp}&origin=${getOrigin()}`));
    app.connectionError = "";
  } catch (error) {
    app.connectionError = error.message;
  }
  if (app.state !== previousState || app.connectionError !== hadError) app.render();
}

export async function pollState() {
  await refreshState();
  setTimeout(pollState, app.state?.isFitting ? FITTING_POLL_INTERVAL_MS : POLL_INTERVAL_MS);
}
