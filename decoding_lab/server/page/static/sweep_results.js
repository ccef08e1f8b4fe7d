// A sweep's answers in a table, and its speed and acceptance in plots.

import { h, table } from "./dom.js";
import { notesOn } from "./figures.js";
import { barChart } from "./plots.js";

/** @param {Sweep} sweep */
export function sweepResults({ setting, records }) {
  const swept = (record) => String(record.settings[setting]);
  const rows = records.map((record) =>
    h(
      "tr",
      {},
      h("th", { scope: "row" }, swept(record)),
      h(
        "td",
        { class: "prose-cell" },
        record.text,
        h(
          "ul",
          { class: "notes" },
          notesOn(record).map((note) => h("li", {}, note)),
        ),
      ),
      h("td", {}, record.shown.figures.speed.text ?? "–"),
      h("td", {}, record.shown.figures.acceptance.text ?? "–"),
    ),
  );
  const plot = (title, measure) =>
    barChart(
      title,
      setting,
      records.map((record) => [swept(record), measure(record.shown.figures)]),
    );
  const hasDrafts = records.some(({ stats }) => stats.drafted);
  return [
    table([setting, "Text", "tokens/s", "accepted"], rows, { class: "results" }),
    h(
      "div",
      { class: "plots" },
      plot("Tokens a second", ({ speed }) => speed.value),
      hasDrafts && plot("Drafts accepted, %", ({ acceptance }) => acceptance.value * 100),
    ),
  ];
}
