// Lanes side by side, with the inspector, the plots and the race. An exported page is this alone.

import { createCard } from "./card.js";
import { COLOURINGS, legendOf } from "./colours.js";
import { button, checkbox, h, replace, select } from "./dom.js";
import { question } from "./figures.js";
import { inspect } from "./inspector.js";
import { compareAnswers } from "./parting.js";
import { draftsByRound, tokensOverTime } from "./plots.js";

/**
 * `view` holds the viewer's choices. `onBranch` is left out where no model runs.
 * @param {{view: Values, onView?: () => void, onBranch?: (record: LabRecord, index: number, token: number) => void}} options
 */
export function createBoard({ view, onView = () => {}, onBranch }) {
  /** @type {Lane[]} */
  let lanes = [];
  let selection = null;
  let raceTimer = null;
  const cards = new WeakMap();
  const grid = h("div", { class: "lanes" });
  const inspector = h("section", { class: "inspector", "aria-label": "Token inspector", "aria-live": "polite" });
  const [legend, plots, clock] = [
    h("ul", { class: "legend", "aria-label": "Legend" }),
    h("div", { class: "plots" }),
    h("output"),
  ];
  const race = button("Replay as a race", () => (raceTimer ? endRace() : startRace()));
  const choose = (name) => (value) => {
    view[name] = value;
    onView();
    show(lanes);
  };
  const colourings = Object.entries(COLOURINGS).map(([key, { name }]) => [key, name]);
  const tools = h(
    "div",
    { class: "row tools" },
    select("Colour by", colourings, view.colouring, choose("colouring")),
    legend,
    checkbox("Show rejected drafts", view.showsRejected, choose("showsRejected")),
    race,
    clock,
  );
  const element = h("div", { class: "board" }, grid, tools, plots);
  grid.addEventListener("keydown", ({ key }) => key === "Escape" && selection && closeInspector());

  const numberOf = (lane) => lanes.indexOf(lane) + 1;
  const traced = () => lanes.filter(({ record }) => record?.finish_reason && record.tokens?.length);

  function referenceFor({ record }) {
    const first = lanes[0].record;
    return record && first && question(record) === question(first) ? first : null;
  }

  function update(lane) {
    const first = lanes.find(({ record }) => record)?.record;
    cards.get(lane).show({
      number: numberOf(lane),
      reference: referenceFor(lane),
      colouring: COLOURINGS[view.colouring],
      selectedAt: selection?.lane === lane ? selection.index : -1,
      namesModel: lanes.some(({ record }) => record && record.shown.model !== first.shown.model),
      prompt: lanes[0].record || !lane.kept ? first && question(first) : null,
    });
  }

  function closeInspector() {
    cards.get(selection.lane).answer.element.focus();
    selection = null;
    inspector.remove();
    lanes.forEach(update);
  }

  function openInspector(lane, index) {
    selection = { lane, index, record: lane.record };
    /** @returns {Side} */
    const side = ({ record }, number, index) => ({
      number,
      record,
      index,
      branch: onBranch && ((at, token) => onBranch(record, at, token)),
    });
    const reference = referenceFor(lane);
    const parting = reference && compareAnswers(lane.record, reference);
    const firstSide = parting?.index === index ? side(lanes[0], 1, parting.referenceIndex) : null;
    replace(inspector, inspect(side(lane, numberOf(lane), index), firstSide, closeInspector));
    cards.get(lane).element.after(inspector);
    inspector.scrollIntoView({ block: "nearest" });
    lanes.forEach(update);
  }

  function endRace() {
    clearInterval(raceTimer);
    raceTimer = null;
    race.textContent = "Replay as a race";
    replace(clock);
    for (const lane of lanes) cards.get(lane).answer.rewind(Infinity);
  }

  function startRace() {
    const started = performance.now();
    const finish = Math.max(...traced().map(({ record }) => record.tokens.at(-1).seconds));
    const tick = () => {
      const seconds = (performance.now() - started) / 1000;
      replace(clock, `${seconds.toFixed(1)} s`);
      for (const lane of traced()) cards.get(lane).answer.rewind(seconds);
      if (seconds > finish) endRace();
    };
    race.textContent = "End the race";
    raceTimer = setInterval(tick, 40);
    tick();
  }

  function show(newLanes) {
    if (raceTimer) endRace();
    const isRearranged = newLanes.length !== lanes.length || newLanes.some((lane, index) => lane !== lanes[index]);
    lanes = [...newLanes];
    for (const lane of lanes) {
      if (!cards.has(lane))
        cards.set(
          lane,
          createCard(lane, (index) => openInspector(lane, index)),
        );
    }
    if (isRearranged)
      replace(
        grid,
        lanes.map((lane) => cards.get(lane).element),
      );
    if (isRearranged || selection?.record !== selection?.lane.record) {
      selection = null;
      inspector.remove();
    }
    grid.dataset.count = String(Math.min(lanes.length, 4));
    grid.classList.toggle("shows-rejected", view.showsRejected);
    lanes.forEach(update);
    tools.hidden = !lanes.some(({ record }) => record);
    race.disabled = !traced().length || lanes.some(({ status }) => status);
    replace(legend, legendOf(COLOURINGS[view.colouring]));
    const plotted = traced().map((lane) => ({ number: numberOf(lane), record: lane.record }));
    const drafted = plotted.filter(({ record }) => record.stats.drafted);
    replace(plots, plotted.length > 0 && tokensOverTime(plotted), drafted.map(draftsByRound));
  }

  return { element, show, update, reveal: (lane) => cards.get(lane).answer.element.focus() };
}

/**
 * A lane that only shows `record`, and names the settings that are not the `usual` ones.
 * @param {LabRecord} record @param {string | null} kept @param {Values} usual @returns {Lane}
 */
export function recordedLane(record, kept, usual) {
  const differs = ([name, value]) =>
    value != null && name in usual && JSON.stringify(value) !== JSON.stringify(usual[name]);
  const named = Object.fromEntries(Object.entries(record.settings).filter(differs));
  return { record, kept, describe: () => ({ settings: record.settings, named }) };
}
