// Why a token was chosen: its alternatives, as each stage saw them.

import { button, h, table } from "./dom.js";
import { partingReason, percent, visible } from "./figures.js";

const ORIGINS = {
  target: "Sampled by the target model",
  draft: "Drafted, and accepted by the target",
  correction: "The target's correction of a rejected draft",
  bonus: "A bonus from the target, after a fully accepted draft",
  prefix: "Forced as part of the prefix",
};
const STAGES = { logprob: "Model", negative_logprob: "Negative", guided_logprob: "Guided", draft_logprob: "Draft" };

const bar = (share, kind = "") =>
  h("td", {}, h("span", { class: `bar ${kind}`, style: `--share: ${Number(share)}` }, percent(share)));

function distribution({ number, record, branch }, index) {
  const token = record.tokens[index];
  const stages = Object.keys(STAGES).filter((stage) => token[stage] != null);
  const candidates = [...token.top, ...token.promoted];
  if (!candidates.some(({ id }) => id === token.id)) candidates.push(token);
  const rows = candidates.map((candidate) => {
    const name = h("code", {}, visible(candidate.text));
    const isChosen = candidate.id === token.id;
    const label = `Continue from ${visible(candidate.text)}`;
    const choice = branch && !isChosen ? button(name, () => branch(index, candidate.id), { "aria-label": label, title: label }) : name;
    return h(
      "tr",
      { class: isChosen && "chosen" },
      h("th", { scope: "row" }, choice, isChosen && h("small", {}, " ✓ chosen"), candidate.id === token.rejected[0]?.id && h("small", {}, " drafted")),
      stages.map((stage) => bar(Math.exp(candidate[stage]))),
      candidate.removed_by ? h("td", { class: "removed" }, `cut by ${candidate.removed_by}`) : bar(candidate.final_probability, "final"),
    );
  });
  const details = `${ORIGINS[token.origin]}. Entropy ${token.entropy.toFixed(2)} nats; after ${token.seconds.toFixed(2)} s.`;
  return h(
    "div",
    {},
    h("h4", {}, `Lane ${number}, token ${index + 1}: `, h("code", {}, visible(candidates.find(({ id }) => id === token.id).text))),
    h("p", { class: "muted" }, details),
    table(["Token", ...stages.map((stage) => STAGES[stage]), "Final"], rows, { class: "candidates" }),
  );
}

/** `side` is {number, record, branch}. At a parting, `firstSide` is the same for lane 1. */
export function inspect(side, firstSide, index, onClose) {
  const reason = firstSide && `Lane ${side.number} leaves lane 1 here. ${partingReason(side.record, firstSide.record, index)}`;
  const sides = firstSide && firstSide.record.tokens ? [firstSide, side] : [side];
  const help = "Model is before penalties and temperature; Final is the chance of being sampled.";
  return [
    button("Close", onClose, { class: "quiet close" }),
    reason && h("p", { class: "reason" }, reason),
    h("div", { class: "sides" }, sides.map((each) => distribution(each, index))),
    h("p", { class: "muted" }, help, side.branch && " Choose an alternative to continue from it in a new lane."),
  ];
}
