// Warnings about class names that look like typos of each other.
import {sendAction} from "./api.js";
import {createButton, createElement, memoizeRender, renderKeepingFocus, setChildren} from "./dom.js";

export const mergeClasses = (name, target) => sendAction("merge-classes", {name, target});
export const dismissWarning = key => sendAction("dismiss-warning", {key});

export function createNameWarnings() {
  const node = createElement("div");
  const createWarning = ({names: [first, second], key}) => createElement("div.card.warning.row", {},
    createElement("span.grow", {}, `“${first}” and “${second}” may be two spellings of one name.`),
    createButton(`Keep only ${first}`, () => mergeClasses(second, first)),
    createButton(`Keep only ${second}`, () => mergeClasses(first, second)),
    createButton("Keep both", () => dismissWarning(key)));
  const render = memoizeRender(warnings => renderKeepingFocus(node, () => setChildren(node, warnings.map(createWarning))));
  return {node, update: state => render(state.similarNames)};
}
