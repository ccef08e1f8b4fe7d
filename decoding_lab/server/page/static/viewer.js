// An exported comparison.

import { createBoard, recordedLane } from "./board.js";
import { h, replace } from "./dom.js";
import { modelName, question } from "./figures.js";
import { sweepResults } from "./sweep_results.js";

const { lanes, kept, sweep } = JSON.parse(document.getElementById("comparison").textContent);
const defaults = JSON.parse(document.getElementById("defaults").textContent);
const first = lanes[0] ?? sweep.records[0];
const board = createBoard({ view: { colouring: "origin", showsRejected: false } });
replace(
  document.querySelector("main"),
  h("header", { class: "masthead" }, h("h1", {}, "Decoding Lab"), h("p", {}, `${modelName(first.model)} on ${first.model.device}`)),
  h("blockquote", {}, question(first)),
  lanes.length > 0 && board.element,
  sweep && h("section", {}, h("h3", {}, `A sweep of ${sweep.setting}`), sweepResults(sweep)),
);
board.show(lanes.map((record, index) => recordedLane(record, kept[index], index ? first.settings : defaults)));
