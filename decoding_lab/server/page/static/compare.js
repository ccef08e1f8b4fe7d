// The Compare tab.

import { createBoard, recordedLane } from "./board.js";
import { catalog, laneDefaultsFor, onCatalog, refreshCatalog } from "./catalog.js";
import { grow, markStopped } from "./channel.js";
import { button, checkbox, createAlert, fileButton, h, replace } from "./dom.js";
import { question, same } from "./figures.js";
import { createFoldedForm } from "./form.js";
import { recall, remember } from "./remembered.js";
import { laneRequests, notable, setupOf } from "./setup.js";
import { exportComparison, openComparison, saveComparison, showSnippets } from "./sharing.js";
import { createSweep } from "./sweep.js";
import { createModeSwitches } from "./switches.js";

const [FEWEST_LANES, MOST_LANES, MOST_KEPT] = [2, 4, 8];

/** @param {LabRecord} record */
const isOnLoadedModel = ({ settings, shown }) => shown.model === catalog.models[settings.use_model ?? "base"]?.label;

/** @param {HTMLElement} root @param {Channel} channel */
export function mount(root, channel) {
  const stored = recall("compare");
  const view = { colouring: "origin", showsRejected: false, together: false, ...stored?.view };
  const shared = {};
  /** @type {ReturnType<typeof createLane>[]} */
  let lanes = [];
  /** @type {Lane[]} */
  let kept = [];
  let isBusy = false;

  const alert = createAlert();
  const attempt =
    (action) =>
    (...values) =>
      alert.attempt(() => action(...values));
  const prompt = h("textarea", { rows: 3, "aria-label": "Prompt", placeholder: "Ask something", oninput: save });
  const runButton = button("Run", () => alert.attempt(runLanes), { class: "primary", title: "Ctrl+Enter" });
  const stopButton = button("Stop", () => channel.stop());
  const addButton = button("Add lane", () => rearrange([...lanes, createLane({})], kept));
  const examples = h("div", { class: "row examples" });
  const requests = () =>
    laneRequests(
      shared,
      lanes.map(({ own }) => own),
    );
  const sharedForm = createFoldedForm("Shared settings", {
    values: shared,
    inherited: () => laneDefaultsFor(shared),
    uses: () => requests().map((request) => ({ ...laneDefaultsFor(request), ...request })),
    onChange: refresh,
  });
  const board = createBoard({ view, onView: save, onBranch: attempt(branch) });
  const sweep = createSweep(runSweep);
  prompt.addEventListener(
    "keydown",
    ({ key, ctrlKey, metaKey }) => key === "Enter" && (ctrlKey || metaKey) && runButton.click(),
  );

  function save() {
    remember("compare", { prompt: prompt.value, shared, lanes: lanes.map(({ own }) => own), view });
  }

  function refresh() {
    for (const part of [sharedForm, ...lanes.flatMap(({ parts }) => parts)]) part.refresh();
    for (const control of [runButton, sweep.start, ...examples.querySelectorAll("button")]) control.disabled = isBusy;
    stopButton.disabled = !isBusy;
    addButton.disabled = isBusy || lanes.length >= MOST_LANES;
    board.show([...lanes, ...kept]);
    save();
  }

  function rearrange(newLanes, newKept) {
    [lanes, kept] = [newLanes, newKept];
    sweep.offer(lanes.length);
    refresh();
  }

  const commonActions = (lane, isRemovable) => [
    { text: "Copy", run: attempt(() => showSnippets(channel, lane.record, root)), disabled: !lane.record },
    {
      text: "Remove",
      sign: "✕",
      run: () =>
        rearrange(
          lanes.filter((other) => other !== lane),
          kept.filter((other) => other !== lane),
        ),
      disabled: isBusy || !isRemovable,
    },
  ];

  /** @param {Values} own @param {LabRecord | null} record @returns {Lane & {own: Values, asked?: Values, parts: {refresh: () => void}[]}} */
  function createLane(own, record = null) {
    const options = {
      values: own,
      inherited: () => ({ ...laneDefaultsFor({ ...shared, ...own }), ...shared }),
      onChange: refresh,
    };
    const parts = [createModeSwitches(options), createFoldedForm("Settings", options)];
    const request = () => requests()[lanes.indexOf(lane)];
    const lane = {
      own,
      record,
      parts,
      editor: h(
        "div",
        { class: "editor" },
        parts.map(({ element }) => element),
      ),
      describe: () => ({ settings: { ...laneDefaultsFor(request()), ...request() }, named: notable(request(), own) }),
      isStale: () => lane.asked && !same(lane.asked, request()),
      actions: () => [
        { text: "Pin", run: attempt(() => keep(lane.record, "Pinned")), disabled: !lane.record?.finish_reason },
        ...commonActions(lane, lanes.length > FEWEST_LANES),
      ],
    };
    return lane;
  }

  function keptLane(record, kind) {
    const lane = recordedLane(record, kind, { ...laneDefaultsFor(record.settings), ...lanes[0].record?.settings });
    return Object.assign(lane, { actions: () => commonActions(lane, true) });
  }

  function requireIdle() {
    if (isBusy) throw new Error("Wait for the running lanes, or stop them.");
  }

  function requireRoom() {
    if (kept.length >= MOST_KEPT)
      throw new Error(`There is room for ${MOST_KEPT} pinned lanes and branches. Remove one.`);
  }

  function keep(record, kind) {
    requireRoom();
    const lane = keptLane(record, kind);
    rearrange(lanes, [...kept, lane]);
    board.reveal(lane);
    return lane;
  }

  /** Streams answers to `asked`. `receive(index, record, isNew)` hears of every change. */
  async function run(asked, together, receive) {
    requireIdle();
    const records = [];
    isBusy = true;
    refresh();
    try {
      await channel.stream({ lanes: asked, together }, (changes) => {
        for (const [index, change] of changes) {
          const isNew = !records[index];
          records[index] = grow(records[index], change);
          receive(index, records[index], isNew);
        }
      });
    } finally {
      records.forEach(markStopped);
      for (const lane of [...lanes, ...kept]) lane.status = null;
      isBusy = false;
      refresh();
    }
    // Another visitor may have loaded another model.
    if (!records.every(isOnLoadedModel)) await refreshCatalog(channel);
  }

  function follow(lane, record, isNew) {
    Object.assign(lane, { record, status: record.finish_reason ? null : "Reading the prompt…" });
    if (isNew || record.finish_reason) refresh();
    else board.update(lane);
  }

  async function runLanes() {
    const [running, asked] = [lanes, structuredClone(requests())];
    let hasBegun = false;
    await run(
      asked.map((request) => ({ ...request, prompt: prompt.value })),
      view.together,
      (index, record, isNew) => {
        // Only now, so that a refused run leaves the last answers in place.
        if (!hasBegun)
          for (const [n, lane] of running.entries())
            Object.assign(lane, { record: null, status: "Waiting its turn…", asked: asked[n] });
        hasBegun = true;
        follow(running[index], record, isNew);
      },
    );
  }

  async function branch(source, index, token) {
    requireRoom();
    if (!isOnLoadedModel(source))
      throw new Error(`That lane ran on ${source.shown.model}. Load that model to continue from it.`);
    const asked = source.messages ? { messages: source.messages } : { prompt: question(source) };
    const request = {
      ...source.settings,
      ...asked,
      prefix_text: null,
      prefix_token_ids: [...source.token_ids.slice(0, index), token],
    };
    let lane;
    await run([request], false, (_, record, isNew) => {
      lane ??= keep(record, "Branch");
      follow(lane, record, isNew);
    });
  }

  async function runSweep(laneIndex, overrides, onRecords) {
    const owns = overrides.map((override) => ({ ...lanes[laneIndex].own, ...override }));
    const others = lanes.map(({ own }) => own);
    const asked = laneRequests(shared, [...owns, ...others]).slice(0, owns.length);
    const records = [];
    await run(
      asked.map((request) => ({ top_logprobs: 0, ...request, prompt: prompt.value })),
      false,
      (index, record) => {
        records[index] = record;
        onRecords(records);
      },
    );
    if (records.length) onRecords(records);
  }

  function adopt(setup, records = []) {
    for (const name of Object.keys(shared)) delete shared[name];
    Object.assign(shared, structuredClone(setup.shared));
    prompt.value = setup.prompt;
    const owns = structuredClone(setup.lanes);
    while (owns.length < FEWEST_LANES) owns.push({});
    rearrange(
      owns.map((own, index) => createLane(own, records[index])),
      kept,
    );
  }

  function comparison() {
    requireIdle();
    const answered = [...lanes, ...kept].filter(({ record }) => record);
    return {
      lanes: answered.map(({ record }) => record),
      kept: answered.map((lane) => lane.kept ?? null),
      sweep: sweep.result,
    };
  }

  async function open(file) {
    requireIdle();
    const opened = await openComparison(channel, file);
    const live = opened.lanes.filter((_, index) => !opened.kept[index]).slice(0, MOST_LANES);
    if (live.length) adopt(setupOf(live), live);
    else for (const lane of lanes) lane.record = null;
    rearrange(
      lanes,
      opened.lanes.flatMap((record, index) =>
        live.includes(record) ? [] : keptLane(record, opened.kept[index] ?? "Pinned"),
      ),
    );
    sweep.show(opened.sweep);
  }

  function offerExamples() {
    const tryOut = attempt(async (example) => {
      adopt(example);
      await runLanes();
    });
    replace(
      examples,
      h("span", { class: "muted" }, "Try"),
      catalog.examples.map((example) => button(example.name, () => tryOut(example), { class: "pill" })),
    );
  }

  const together = checkbox(
    "Run lanes together",
    view.together,
    (on) => {
      view.together = on;
      save();
    },
    { title: "One batch for all lanes: sooner done, but their timings no longer compare." },
  );
  const files = h(
    "span",
    { class: "row push" },
    button(
      "Save",
      attempt(() => saveComparison(comparison())),
    ),
    fileButton("Open", ".json,application/json", attempt(open)),
    button(
      "Export page",
      attempt(() => exportComparison(channel, comparison())),
    ),
  );
  replace(
    root,
    h("div", { class: "ask" }, prompt, h("div", { class: "go" }, runButton, stopButton)),
    examples,
    alert.element,
    h("div", { class: "row" }, addButton, together, files),
    h("div", { class: "panel" }, sharedForm.element),
    board.element,
    sweep.element,
  );
  offerExamples();
  adopt(stored ?? catalog.examples[0]);
  onCatalog(() => {
    offerExamples();
    rearrange(lanes, kept);
  });
}
