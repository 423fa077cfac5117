// A combobox of class names. Enter takes the name as typed; any other match needs an arrow key or a click.
import {getClassNames} from "./api.js";
import {createClassChip, getClassKey, IGNORE} from "./class_keys.js";
import {createElement, createKeyHint, setChildren} from "./dom.js";

const MATCH_RANK = {exact: 0, prefix: 1, substring: 2, fuzzy: 3, none: 4};
let comboboxCount = 0;

// Levenshtein distance, with a transposition of adjacent characters counted as one edit.
function computeEditDistance(a, b) {
  const rows = [Array.from({length: b.length + 1}, (_, j) => j)];
  for (let i = 1; i <= a.length; i++) {
    const row = (rows[i] = [i]);
    for (let j = 1; j <= b.length; j++) {
      row[j] = Math.min(row[j - 1] + 1, rows[i - 1][j] + 1, rows[i - 1][j - 1] + (a[i - 1] !== b[j - 1]));
      if (a[i - 1] === b[j - 2] && a[i - 2] === b[j - 1] && i > 1) row[j] = Math.min(row[j], rows[i - 2][j - 2] + 1);
    }
  }
  return rows[a.length][b.length];
}

// `query` and `name` are in lower case.
function rankMatch(query, name) {
  if (name.startsWith(query)) return name === query ? MATCH_RANK.exact : MATCH_RANK.prefix;
  if (name.includes(query)) return MATCH_RANK.substring;
  const maxEditDistance = query.length > 6 ? 2 : 1;
  return computeEditDistance(query, name) <= maxEditDistance ? MATCH_RANK.fuzzy : MATCH_RANK.none;
}

function listOptions(query) {
  const matches = [...getClassNames(), IGNORE]
    .map(name => ({name, rank: rankMatch(query.toLowerCase(), name.toLowerCase())}))
    .filter(option => option.rank < MATCH_RANK.none)
    .sort((a, b) => a.rank - b.rank);
  return !query || matches[0]?.rank === MATCH_RANK.exact ? matches : [...matches, {name: query, isNew: true}];
}

// `onSelect` receives the class name, and whether it is new. The returned element exposes its text field as `input`.
export function createClassCombobox(placeholder, onSelect) {
  const listbox = createElement("ul", {
    role: "listbox", id: `class-options-${++comboboxCount}`, "aria-label": "Matching classes", hidden: true, tabIndex: -1,
  });
  const input = createElement("input", {
    placeholder, autocomplete: "off", spellcheck: false, role: "combobox",
    "aria-label": placeholder, "aria-controls": listbox.id, "aria-expanded": false,
  });
  let options = [], activeIndex = -1;

  function renderOptions(isExpanded) {
    options = isExpanded ? listOptions(input.value.trim().normalize()) : [];
    activeIndex = Math.min(activeIndex, options.length - 1);
    setChildren(listbox, options.map((option, index) => createElement("li", {
      role: "option", id: `${listbox.id}-${index}`, "aria-selected": index === activeIndex,
      onmousedown: event => event.preventDefault(), onclick: () => selectOption(option),
    }, option.isNew ? `New class: ${option.name}` : [
      createClassChip(option.name), getClassKey(option.name) && createKeyHint(getClassKey(option.name)),
    ])));
    listbox.hidden = !options.length;
    input.setAttribute("aria-expanded", !listbox.hidden);
    input.setAttribute("aria-activedescendant", listbox.children[activeIndex]?.id ?? "");
    listbox.children[activeIndex]?.scrollIntoView({block: "nearest"});
  }

  function clearInput() {
    [input.value, activeIndex] = ["", -1];
    renderOptions(false);
  }

  function selectOption(option) {
    clearInput();
    onSelect(option.name, Boolean(option.isNew));
  }

  function handleEnter() {
    if (activeIndex >= 0) return selectOption(options[activeIndex]);
    if (!input.value.trim()) return;
    if (options.length === 1 || options[0].rank === MATCH_RANK.exact) return selectOption(options[0]);
    activeIndex = options.length - 1;  // similar classes exist, so a new one takes a second Enter
    renderOptions(true);
  }

  input.oninput = () => { activeIndex = -1; renderOptions(true); };
  input.onclick = () => renderOptions(true);
  input.onblur = () => { activeIndex = -1; renderOptions(false); };
  input.onkeydown = event => {
    const offset = {ArrowDown: 1, ArrowUp: -1}[event.key];
    if (offset) {
      activeIndex = Math.max(0, activeIndex + offset);
      renderOptions(true);
    } else if (event.key === "Enter" && !event.isComposing && !event.repeat) {
      renderOptions(true);
      handleEnter();
    } else if (event.key === "Escape") {
      clearInput();
      input.closest("[tabindex]:not(input)").focus();
    } else return;
    event.preventDefault();
  };
  return Object.assign(createElement("div.combobox", {}, input, listbox), {input, clearInput});
}
