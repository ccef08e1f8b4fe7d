// One lane on the board.

import { createAnswer } from "./answer.js";
import { button, facts, h, replace } from "./dom.js";
import { figuresOf, modeName, notesOn, question, same } from "./figures.js";
import { compareAnswers } from "./parting.js";

/** Rebuilds `element` only when `key` changes, so that buttons keep the focus while text streams. */
function keyed(element) {
  let last;
  return (key, build) => {
    if (!same(key, last)) replace(element, build());
    last = key;
  };
}

/** @param {any[]} pair */
const chip = ([name, value]) => {
  const text = `${name} ${name === "prefix_token_ids" ? `(${value.length})` : typeof value === "object" ? JSON.stringify(value) : value}`;
  return h("li", { title: text, class: name === "model" && name }, text);
};

/** @param {Lane} lane @param {(index: number) => void} onSelect */
export function createCard(lane, onSelect) {
  const answer = createAnswer(onSelect);
  const [header, chips, comparison] = [h("header"), h("ul", { class: "chips" }), h("div", { class: "row" })];
  const [figures, notes] = [h("div"), h("ul", { class: "notes" })];
  const [showHeader, showChips, showComparison] = [header, chips, comparison].map(keyed);
  const top = h("div", { class: "top" }, header, lane.editor, chips);
  const element = h("section", { class: "lane" }, top, answer.element, h("footer", {}, figures, comparison, notes));

  function show({ number, reference, colouring, selectedAt, prompt, namesModel }) {
    const { record } = lane;
    const { settings, named } = lane.describe();
    const actions = lane.actions?.() ?? [];
    element.setAttribute("aria-label", `Lane ${number}`);
    element.classList.toggle("kept", Boolean(lane.kept));
    answer.element.dataset.hint = lane.status ?? (record ? "" : "The answer appears here.");
    const title = settings.lane_name || modeName(settings);
    showHeader([number, title, actions], () => [
      h("span", { class: "number" }, number),
      h("h3", {}, title),
      lane.kept && h("span", { class: "tag" }, lane.kept),
      h(
        "span",
        { class: "actions" },
        actions.map(({ text, sign, run, disabled }) =>
          button(sign ?? text, run, {
            class: "quiet",
            disabled,
            title: sign && text,
            "aria-label": `${text} lane ${number}`,
          }),
        ),
      ),
    ]);
    const origin = record && (lane.kept || namesModel) ? [["model", record.shown.model]] : [];
    if (record && question(record) !== prompt) origin.push(["prompt", question(record)]);
    const others = Object.entries(named).filter(([name]) => name !== "lane_name");
    showChips([origin, named], () => [...origin, ...others].map(chip));

    const isCompared = record && reference && record !== reference;
    const { index = -1, partsAt, sameIn } = isCompared ? compareAnswers(record, reference) : {};
    const seed = isCompared && record.settings.seed === reference.settings.seed ? null : record?.settings.seed;
    answer.show(record, colouring, index, selectedAt);
    showComparison([index, partsAt, sameIn, Boolean(record?.tokens), seed], () => [
      seed != null && h("span", { class: "muted" }, `Seed ${seed}`),
      partsAt &&
        button(`Leaves lane 1 at ${partsAt}`, () => onSelect(index), { class: "link", disabled: !record.tokens }),
      sameIn && h("span", { class: "agrees" }, `✓ Same ${sameIn} as lane 1`),
    ]);
    replace(figures, record && facts(figuresOf(record, reference)));
    const stale = lane.isStale?.() && "The settings have changed since this answer.";
    replace(notes, record && [stale, ...notesOn(record)].filter(Boolean).map((note) => h("li", {}, note)));
  }
  return { element, answer, show };
}
