// An exported comparison.

import { createBoard, recordedLane } from "./board.js";
import { catalog } from "./catalog.js";
import { h, replace } from "./dom.js";
import { question } from "./figures.js";
import { sweepResults } from "./sweep_results.js";

/** @type {Comparison} */
const { lanes, kept, sweep } = JSON.parse(document.getElementById("comparison").textContent);
Object.assign(catalog, JSON.parse(document.getElementById("catalog").textContent));
const first = lanes[0] ?? sweep.records[0];
const board = createBoard({ view: { colouring: "origin", showsRejected: false } });
replace(
  document.querySelector("main"),
  h(
    "header",
    { class: "masthead" },
    h("h1", {}, "Decoding Lab"),
    h("p", {}, `${first.shown.model} on ${first.model.device}`),
  ),
  h("blockquote", {}, question(first)),
  lanes.length > 0 && board.element,
  sweep && h("section", {}, h("h3", {}, `A sweep of ${sweep.setting}`), sweepResults(sweep)),
);
board.show(lanes.map((record, index) => recordedLane(record, kept[index], index ? first.settings : catalog.defaults)));
