// A sweep's answers in a table, and its speed and acceptance in plots.

import { h, table } from "./dom.js";
import { acceptance, notesOn, percent, speed } from "./figures.js";
import { barChart } from "./plots.js";

export function sweepResults({ setting, records }) {
  const valueOf = (record) => String(record.settings[setting]);
  const rows = records.map((record) =>
    h(
      "tr",
      {},
      h("th", { scope: "row" }, valueOf(record)),
      h("td", { class: "prose-cell" }, record.text, h("ul", { class: "notes" }, notesOn(record).map((note) => h("li", {}, note)))),
      h("td", {}, speed(record)?.toFixed(1) ?? "–"),
      h("td", {}, acceptance(record) == null ? "–" : percent(acceptance(record))),
    ),
  );
  const plot = (title, measure) => barChart(title, setting, records.map((record) => [valueOf(record), measure(record)]));
  const hasDrafts = records.some(({ stats }) => stats.drafted);
  return [
    table([setting, "Text", "tokens/s", "accepted"], rows, { class: "results" }),
    h("div", { class: "plots" }, plot("Tokens a second", speed), hasDrafts && plot("Drafts accepted, %", (record) => acceptance(record) * 100)),
  ];
}
