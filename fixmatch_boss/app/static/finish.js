// The Finish screen: the acceptance threshold, and every run with its changes and exports.
import {createAcceptancePanel} from "./acceptance.js";
import {app, createLoader, getModalityName, sendAction} from "./api.js";
import {createElement, formatCount, memoizeRender, renderKeepingFocus, setChildren} from "./dom.js";

const OUTPUT_TITLES = {
  sorted: "Items sorted into class directories", litert: "LiteRT model", onnx: "ONNX model", saved_model: "TensorFlow SavedModel",
};
const DOWNLOADABLE_OUTPUTS = ["litert", "onnx"];

const createDownloadLink = (kind, text, runNumber) => createElement("a.button", {
  id: `download-${kind}-${runNumber}`, href: `download/${kind}${runNumber ? `?run=${runNumber}` : ""}`, target: kind === "report" ? "_blank" : "",
}, text);

// A disabled button would lose the keyboard focus, so one that is unavailable only ignores clicks.
function createWriteButton(task, text, isAvailable, sendRequest, selector = "button") {
  const activeTask = app.state.finish.task, isDisabled = Boolean(activeTask) || !isAvailable;
  return createElement(selector, {id: `write-${task}`, "aria-disabled": isDisabled, onclick: () => isDisabled || sendRequest()},
    activeTask === task ? "Writing…" : text);
}

function createRunCard(run, isOpen, onToggle) {
  const {number, outputs} = run, date = new Date(1000 * run.writtenAt).toLocaleString([], {dateStyle: "medium", timeStyle: "short"});
  const createOutputRow = ([kind, title]) => createElement("div.row.list-row", {},
    createElement("div.grow", {}, title, outputs[kind] && createElement("p", {}, createElement("code", {}, outputs[kind]))),
    !outputs[kind] && createWriteButton(`${kind}-${number}`, "Write", true, () => sendAction("write-output", {kind, run_number: number})),
    outputs[kind] && DOWNLOADABLE_OUTPUTS.includes(kind) && [
      createDownloadLink(kind, "Download", number),
      ...Array.from({length: run.tokenizerCount}, (_, index) => createDownloadLink(`${kind}-${index}`, `Tokenizer ${index + 1}`, number)),
    ]);
  const acceptedText = `${run.acceptedCount.toLocaleString()} of ${formatCount(run.itemCount, getModalityName())} accepted`;
  return createElement("details.card.run", {open: isOpen, ontoggle: event => onToggle(event.target.open)},
    createElement("summary", {id: `run-${number}`}, createElement("strong", {}, `Run ${number}`),
      createElement("span.muted", {}, ` ${date} · ${formatCount(run.labelCount, "label")} · ${acceptedText}`)),
    createElement("p", {}, createElement("code", {}, run.path)),
    run.lines.map(line => createElement("p", {}, line)),
    run.previousNumber && [
      createElement("h3", {}, `Since run ${run.previousNumber}`), createElement("ul", {}, run.changes.map(line => createElement("li", {}, line))),
    ],
    createElement("div.row.list-row", {},
      createDownloadLink("predictions", "Download the predictions", number), createDownloadLink("report", "Open the report", number)),
    run.finetuningOffer && createElement("div.row.list-row", {}, createElement("span.grow", {}, run.finetuningOffer),
      createWriteButton(`finetune-${number}`, "Fine-tune", true, () => sendAction("finetune", {run_number: number}))),
    Object.entries(OUTPUT_TITLES).map(createOutputRow));
}

function formatRunHint(isCurrent, isReady) {
  if (isCurrent) return "The last run has all of your labels and audit answers.";
  if (!isReady) return "A run needs predictions for at least two classes, and a fully encoded pool.";
  return "A run contains the classifier, a prediction for every item, the certified threshold and a report. You can label more and write another.";
}

export function createFinishScreen() {
  const runList = createElement("div"), acceptancePanel = createAcceptancePanel(), openStates = new Map();
  let runs = [];
  const render = memoizeRender(({error, isCurrent}, isReady) => renderKeepingFocus(runList, () => setChildren(runList,
    error && createElement("p.card.warning", {role: "alert"}, error),
    createElement("section.card", {},
      createElement("h2", {}, "Write a run"), createElement("p", {}, formatRunHint(isCurrent, isReady)),
      createElement("div.row", {},
        createWriteButton("run", runs.length ? "Write a new run" : "Write the run", isReady && !isCurrent, () => sendAction("write-run"), "button.primary"),
        createDownloadLink("labels", "Download the labels"))),
    runs.map((run, index) => createRunCard(run, openStates.get(run.number) ?? index === 0, isOpen => openStates.set(run.number, isOpen))))));
  const loadRuns = createLoader("runs", result => { runs = result; app.render(); });
  return {
    node: createElement("div.page.finish", {}, runList, acceptancePanel.node),
    update(state) {
      loadRuns(state.finish.finishedTaskCount);
      render(state.finish, Boolean(state.quality) && state.encodedCount === state.itemCount, runs);
      acceptancePanel.update(state);
    },
  };
}
