// One setting over a list of values.

import { catalog } from "./catalog.js";
import { button, createAlert, h, replace, select } from "./dom.js";
import { sweepResults } from "./sweep_results.js";

const SUGGESTIONS = {
  guidance_scale: "1, 1.5, 2, 3",
  temperature: "0, 0.5, 1, 1.5",
  draft_k: "1, 2, 4, 8, -1",
  lora_scale: "0, 0.5, 1, 1.5",
  seed: "1, 2, 3, 4",
};

/** `run(laneIndex, overrides, onRecords)` answers once for each of `overrides`. */
export function createSweep(run) {
  const alert = createAlert();
  const values = h("input", { type: "text", value: SUGGESTIONS.guidance_scale });
  const [choices, results] = [h("span", { class: "row" }), h("div")];
  const start = button("Run sweep", () => alert.attempt(runSweep));
  const element = h(
    "details",
    { class: "fold panel" },
    h("summary", {}, "Sweep one setting"),
    h("div", { class: "row" }, choices, h("label", { class: "pick" }, "Values", values), start),
    alert.element,
    results,
  );
  const sweep = { element, start, result: null, show, offer };
  let [setting, laneIndex] = ["guidance_scale", "0"];

  function offer(laneCount) {
    const names = Object.keys(SUGGESTIONS).filter(
      (name) => name !== "lora_scale" || Object.values(catalog.models).some(({ facts }) => facts.has_adapter),
    );
    if (Number(laneIndex) >= laneCount) laneIndex = "0";
    if (!names.includes(setting)) [setting, values.value] = [names[0], SUGGESTIONS[names[0]]];
    replace(
      choices,
      select(
        "Setting",
        names.map((name) => [name, name]),
        setting,
        (name) => {
          [setting, values.value] = [name, SUGGESTIONS[name]];
        },
      ),
      select(
        "Based on",
        Array.from({ length: laneCount }, (_, n) => [String(n), `lane ${n + 1}`]),
        laneIndex,
        (index) => {
          laneIndex = index;
        },
      ),
    );
  }

  function show(result) {
    sweep.result = result;
    if (result) element.open = true;
    replace(results, result && sweepResults(result));
  }

  async function runSweep() {
    const [name, listed] = [setting, values.value.split(/[\s,;]+/).filter(Boolean)];
    if (!listed.length || listed.length > catalog.limits.lanes) {
      throw new Error(`Give from 1 to ${catalog.limits.lanes} values, with commas between.`);
    }
    const implied = name === "draft_k" ? { speculative_sampling: true } : {};
    const overrides = listed.map((value) => ({ ...implied, [name]: value }));
    await run(Number(laneIndex), overrides, (records) => show({ setting: name, records })).catch((error) => {
      throw new Error(error.message.replace(/^Lane/, "Value"));
    });
  }
  return sweep;
}
