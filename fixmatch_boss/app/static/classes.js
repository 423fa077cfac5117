// The Classes screen: an overview of each class's examples, counts and precision, and the warnings.
import {saveClass} from "./answers.js";
import {app, createLoader, getModalityName, sendAction} from "./api.js";
import {openClassDialog} from "./class_dialog.js";
import {createClassChip, getClassColor, getClassKey} from "./class_keys.js";
import {
  createButton, createElement, createHiddenText, createKeyHint, formatAddress, formatCount, formatPercent, memoizeRender,
  renderKeepingFocus, setChildren,
} from "./dom.js";
import {createNameWarnings, dismissWarning} from "./name_warnings.js";
import {createPreview, requirePainted} from "./previews.js";
import {openViewer} from "./viewer.js";

const MAX_ROWS = 100, MAX_SUSPECT_ROWS = 3;
const SORT_ORDERS = {
  key: ["By key", (a, b) => a.keyIndex - b.keyIndex],
  name: ["By name", (a, b) => a.name.localeCompare(b.name, undefined, {numeric: true})],
  labels: ["Fewest labels", (a, b) => a.labelCount - b.labelCount],
  predicted: ["Most predicted", (a, b) => (b.predictedCount ?? 0) - (a.predictedCount ?? 0)],
  precision: ["Lowest precision", (a, b) => (a.precision ?? 0) - (b.precision ?? 0)],
};

const createBrowseLink = (text, view, query) => createElement("a", {href: formatAddress("browse", {view, query})}, text);

function createBar(fraction, className) {
  const fill = createElement("span");
  Object.assign(fill.style, {width: `${100 * fraction}%`, background: getClassColor(className)});
  return createElement("div.bar", {}, fill);
}

export function createClassesScreen({sort, filter = ""}) {
  const classList = createElement("div"), suspectList = createElement("div"), nameWarnings = createNameWarnings();
  const thumbnails = new Map();
  let details = {classes: [], suspects: []};

  function createThumbnail(itemIds, index, id) {
    if (!thumbnails.has(id)) thumbnails.set(id, createPreview(itemIds[index]));
    const onclick = () => openViewer(itemIds, index);
    return createElement("button.thumbnail", {id, tabIndex: index ? -1 : 0, onclick}, createHiddenText(`Example ${index + 1}`), thumbnails.get(id));
  }

  function createClassRow(entry, maxPredictedCount) {
    const {name, keyIndex, description, labelCount, predictedCount = 0, precision, answerCount, examples = []} = entry;
    const shownExamples = getModalityName() === "text" ? examples.slice(0, 2) : examples;
    const source = answerCount ? `measured on ${formatCount(answerCount, "answer")}` : "estimated";
    return createElement("article.class-row", {},
      createElement("div.class-name", {}, createElement("h3", {}, createClassChip(name), getClassKey(name) && createKeyHint(getClassKey(name))),
        description && createElement("p.muted", {}, description)),
      createElement("div.examples", {}, shownExamples.map((itemId, index) => createThumbnail(examples, index, `example-${keyIndex}-${itemId}`))),
      createElement("div.muted", {}, createBrowseLink(`${labelCount} labeled`, "labeled", name), ", ",
        createBrowseLink(`${predictedCount.toLocaleString()} predicted`, "class", name), createBar(predictedCount / maxPredictedCount, name)),
      createElement("div.muted", {}, precision === undefined ? "No predictions" :
        [createElement("strong", {}, `${formatPercent(precision)} precision`), createElement("div", {}, source)]),
      createElement("button", {id: `edit-${keyIndex}`, "aria-label": `Edit ${name}`, onclick: () => openClassDialog(entry)}, "Edit"));
  }

  function createSuspectRow({item, resembles, key}) {
    const label = app.state.labels[item], thumbnail = createThumbnail([item], 0, `suspect-${item}`);
    return createElement("div.row.list-row.suspect", {}, thumbnail,
      createElement("span.grow", {}, "Labeled ", createClassChip(label), ", but resembles ", createClassChip(resembles)),
      createButton(`Change to ${resembles}`, () => requirePainted(thumbnail.firstChild) && saveClass([item], resembles, "browsing")),
      createButton(`Keep ${label}`, () => dismissWarning(key)));
  }

  const renderSuspects = memoizeRender(suspects => renderKeepingFocus(suspectList, () => setChildren(suspectList,
    suspects.length > 0 && createElement("section.card", {},
      createElement("h2", {}, createBrowseLink(`${formatCount(suspects.length, "label")} may be wrong`, "suspects")),
      suspects.slice(0, MAX_SUSPECT_ROWS).map(createSuspectRow)))));
  const renderRows = memoizeRender((entries, maxPredictedCount) => renderKeepingFocus(classList, () => setChildren(classList,
    entries.slice(0, MAX_ROWS).map(entry => createClassRow(entry, maxPredictedCount)),
    entries.length > MAX_ROWS && createElement("p.muted", {}, `Filter or sort to see the other ${entries.length - MAX_ROWS} classes.`),
    !entries.length && createElement("p.muted", {}, "No class matches."))));

  function render() {
    const detailsByName = new Map(details.classes), query = filterInput.value.trim().toLowerCase();
    const entries = app.state.classes.map(entry => ({...entry, ...detailsByName.get(entry.name)}));
    const matches = entries.filter(({name, description}) => `${name} ${description}`.toLowerCase().includes(query));
    renderRows(matches.sort(SORT_ORDERS[sortSelect.value][1]), Math.max(1, ...entries.map(entry => entry.predictedCount ?? 0)));
    renderSuspects(details.suspects.filter(({item}) => item in app.state.labels));
  }

  function applyFilter() {
    history.replaceState(null, "", formatAddress("classes", {sort: sortSelect.value, filter: filterInput.value}));
    render();
  }

  async function addClass(event) {
    event.preventDefault();
    if (await sendAction("add-classes", {names: [nameInput.value]})) nameInput.value = "";
  }

  const loadDetails = createLoader("classes", result => { details = result; render(); });
  const filterInput = createElement("input.grow", {type: "search", value: filter, placeholder: "Filter", "aria-label": "Filter", oninput: applyFilter});
  const sortSelect = createElement("select", {"aria-label": "Sort order", onchange: applyFilter},
    Object.entries(SORT_ORDERS).map(([value, [title]]) => createElement("option", {value, selected: value === sort}, title)));
  const nameInput = createElement("input.grow", {placeholder: "A new class", "aria-label": "A new class", required: true});
  return {
    node: createElement("div.page", {}, nameWarnings.node, suspectList, createElement("section.card", {},
      createElement("div.row.toolbar", {}, createElement("h2", {}, "Classes"), filterInput, sortSelect,
        createElement("form.row.grow", {onsubmit: addClass}, nameInput, createElement("button.primary", {}, "Add"))),
      classList)),
    update(state) {
      nameWarnings.update(state);
      loadDetails(`${state.version} ${state.fitVersion}`);
      render();
    },
  };
}
