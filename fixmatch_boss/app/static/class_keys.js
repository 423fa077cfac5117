// Each class's hotkey and color. Both follow from its `keyIndex`, so they are the same on every screen.
import {app} from "./api.js";
import {createElement, createKeyHint} from "./dom.js";

export const IGNORE = "ignore";
// The letters are those that no screen uses for a command. Further classes take a prefix key first.
const CLASS_KEYS = [..."1234567890qwtiopdgjklzvbnm"];
export const PREFIX_KEYS = [",", ".", ";"];
const GOLDEN_ANGLE = 137.5;  // consecutive hues stay far apart

const findClass = className => app.state.classes.find(entry => entry.name === className);

function formatKey({keyIndex}) {
  const prefix = ["", ...PREFIX_KEYS][Math.floor(keyIndex / CLASS_KEYS.length)];
  return prefix === undefined ? "" : prefix + CLASS_KEYS[keyIndex % CLASS_KEYS.length];
}

export const getClassKey = className => (className === IGNORE ? "x" : findClass(className) ? formatKey(findClass(className)) : "");
export const findClassByKey = key => (key === "x" ? IGNORE : app.state.classes.find(entry => formatKey(entry) === key)?.name);

export function getClassColor(className) {
  const index = findClass(className)?.keyIndex;
  if (index === undefined) return "var(--border-strong)";
  return `oklch(${[0.62, 0.76, 0.52][Math.floor(index / 4) % 3]} 0.17 ${(255 + GOLDEN_ANGLE * index) % 360})`;
}

// Changes whenever a chip or a key hint would, for `memoizeRender`.
export const getClassSignature = () => app.state.classes.map(({name, keyIndex}) => [name, keyIndex]);

export function createClassChip(className, text = className) {
  const parts = text.split(/(?<=_)/).flatMap((part, index) => [index && createElement("wbr"), part]);  // a line may break after _
  const chip = createElement("span.chip", {title: text}, createElement("span.chip-text", {dir: "auto"}, parts));
  chip.style.setProperty("--class-color", getClassColor(className));
  return chip;
}

export function createClassButton(className, onSelect) {
  const key = getClassKey(className), text = className === IGNORE ? "None of these (ignore)" : className;
  const button = createElement("button.class-button", {onclick: () => onSelect(className)},
    createClassChip(className, text), key && createKeyHint(key));
  button.dataset.className = className;
  return button;
}

export const createClassButtons = onSelect =>
  [...app.state.classes.map(entry => entry.name), IGNORE].map(className => createClassButton(className, onSelect));
