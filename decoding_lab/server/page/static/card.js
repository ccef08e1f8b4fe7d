// One lane on the board.

import { createAnswer } from "./answer.js";
import { button, facts, h, replace } from "./dom.js";
import { figuresOf, modeName, modelName, notesOn, parting, question, same } from "./figures.js";

/** Rebuilds `element` only when `key` changes, so that buttons keep the focus while text streams. */
function keyed(element) {
  let last;
  return (key, build) => {
    if (!same(key, last)) replace(element, build());
    last = key;
  };
}

const chip = ([name, value]) => {
  const text = `${name} ${name === "prefix_token_ids" ? `(${value.length})` : typeof value === "object" ? JSON.stringify(value) : value}`;
  return h("li", { title: text }, text);
};

/**
 * A lane has a `record` or null, and `describe()`, which gives its settings and those worth naming.
 * It may have an `editor` element, `actions()`, a `status`, and `kept` ("Pinned" or "Branch").
 */
export function createCard(lane, onSelect) {
  const answer = createAnswer(onSelect);
  const [header, chips, comparison] = [h("header"), h("ul", { class: "chips" }), h("div", { class: "row" })];
  const [figures, notes] = [h("div"), h("ul", { class: "notes" })];
  const [showHeader, showChips, showComparison] = [header, chips, comparison].map(keyed);
  const top = h("div", { class: "top" }, header, lane.editor, chips);
  const element = h("section", { class: "lane" }, top, answer.element, h("footer", {}, figures, comparison, notes));

  function show({ number, reference, colouring, selectedAt, prompt }) {
    const { record } = lane;
    const { settings, named } = lane.describe();
    const actions = lane.actions?.() ?? [];
    element.setAttribute("aria-label", `Lane ${number}`);
    element.classList.toggle("kept", Boolean(lane.kept));
    answer.element.dataset.hint = lane.status ?? (record ? "" : "The answer appears here.");
    showHeader([number, modeName(settings), actions], () => [
      h("span", { class: "number" }, number),
      h("h3", {}, modeName(settings)),
      lane.kept && h("span", { class: "tag" }, lane.kept),
      h("span", { class: "actions" }, actions.map(({ text, sign, run, disabled }) =>
        button(sign ?? text, run, { class: "quiet", disabled, title: sign && text, "aria-label": `${text} lane ${number}` }))),
    ]);
    const origin = lane.kept ? [["model", modelName(record.model)]] : [];
    if (record && question(record) !== prompt) origin.push(["prompt", question(record)]);
    showChips([origin, named], () => [...origin, ...Object.entries(named)].map(chip));

    const isCompared = record && reference && record !== reference;
    const partsAt = isCompared ? parting(record, reference) : -1;
    const isSame = isCompared && record.finish_reason && record.token_ids.length > 0 && same(record.token_ids, reference.token_ids);
    const seed = isCompared && record.settings.seed === reference.settings.seed ? null : record?.settings.seed;
    answer.show(record, colouring, partsAt, selectedAt);
    showComparison([partsAt, isSame, Boolean(record?.tokens), seed], () => [
      seed != null && h("span", { class: "muted" }, `Seed ${seed}`),
      partsAt >= 0 && button(`Leaves lane 1 at token ${partsAt + 1}`, () => onSelect(partsAt), { class: "link", disabled: !record.tokens }),
      isSame && h("span", { class: "agrees" }, "✓ Same tokens as lane 1"),
    ]);
    replace(figures, record && facts(figuresOf(record, reference)));
    const stale = lane.isStale?.() && "The settings have changed since this answer.";
    replace(notes, record && [stale, ...notesOn(record)].filter(Boolean).map((note) => h("li", {}, note)));
  }
  return { element, answer, show };
}
