// The precision against coverage plot, the target precision, and the threshold that the audit certifies.
import {app, createLoader, getModalityName, sendAction} from "./api.js";
import {createElement, formatCount, formatPercent, setChildren} from "./dom.js";

const TARGETS = [0.8, 0.9, 0.95, 0.98, 0.99];

function createSvgElement(tagName, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tagName);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return setChildren(node, ...children);
}

// `chart` is the result of `create_coverage_chart`, in coordinates from 0 to 100.
function createPlot(chart) {
  const createLine = (cssClass, points) => createSvgElement("polyline", {class: cssClass, points});
  const createAxis = (selector, ...labels) => createElement(selector, {}, labels.map(label => createElement("span", {}, label)));
  const createLegendEntry = (cssClass, text) => createElement(`span.${cssClass}`, {}, text);
  const isCertified = chart.threshold_x !== null;
  return createElement("figure.plot", {},
    createAxis("div.y-axis", "100%", formatPercent(chart.y_min)),
    createSvgElement("svg", {viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": "Precision against coverage"},
      isCertified && createSvgElement("rect", {width: chart.threshold_x, height: 100}),
      createLine("target", `0,${chart.target_y} 100,${chart.target_y}`),
      createLine("bound", chart.bound_points), createLine("estimate", chart.estimate_points)),
    createAxis("div.x-axis", "0%", "Coverage", "100%"),
    createElement("figcaption", {}, createLegendEntry("estimate", "Precision"), createLegendEntry("bound", "Lower bound"),
      createLegendEntry("target", "Target"), isCertified && createLegendEntry("accepted", "Accepted")));
}

export function createAcceptancePanel() {
  const content = createElement("div");
  const targetSelect = createElement("select", {onchange: () => sendAction("set-target", {target: Number(targetSelect.value)})},
    [...new Set([...TARGETS, app.state.targetPrecision])].map(value => createElement("option", {value}, formatPercent(value))));
  const loadAcceptance = createLoader("acceptance", ({lines, chart, acceptedCount, unlabeledCount, isCertified, minAnswerCount}) => {
    if (!lines) return setChildren(content, createElement("p.muted", {}, "There are no predictions yet."));
    setChildren(content,
      createElement("p.accepted-count", {}, createElement("strong", {}, acceptedCount.toLocaleString()),
        ` of ${formatCount(unlabeledCount, `unlabeled ${getModalityName()}`)} accepted `,
        createElement(isCertified ? "span.badge.success" : "span.badge.warning", {}, isCertified ? "Certified" : "Not certified")),
      chart ? createPlot(chart) : createElement("p.muted", {}, `Precision is plotted against coverage after ${minAnswerCount} audit answers.`),
      lines.map(line => createElement("p.muted", {}, line)));
  });
  return {
    node: createElement("section.card.acceptance", {"aria-label": "Acceptance", tabIndex: 0},
      createElement("label.row", {}, createElement("strong.grow", {}, "Target precision"), targetSelect), content),
    update(state) {
      if (!app.pendingActions.length) targetSelect.value = state.targetPrecision;
      loadAcceptance(`${state.fitVersion} ${state.targetPrecision}`);
    },
  };
}
