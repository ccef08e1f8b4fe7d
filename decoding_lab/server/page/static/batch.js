// The Batch tab.

import { catalog, defaultsFor, onCatalog } from "./catalog.js";
import { button, createAlert, fileButton, h, replace, select, table } from "./dom.js";
import { createFoldedForm, createForm } from "./form.js";
import { recall, remember } from "./remembered.js";
import { createModeSwitches } from "./switches.js";

const MOST_SHOWN = 400;

/** @param {HTMLElement} root @param {Channel} channel */
export function mount(root, channel) {
  const fresh = {
    visitor: crypto.getRandomValues(new Uint32Array(4)).join("-"),
    ending: ".csv",
    options: {},
    settings: {},
  };
  const state = { ...fresh, ...recall("batch") };
  let path = null;

  const alert = createAlert();
  // A row of the file may end with an answer, which a lane or a chat cannot.
  const editing = {
    values: state.settings,
    inherited: () => ({ ...defaultsFor(state.settings), ends_with_assistant: true }),
    onChange: refresh,
  };
  const parts = [
    createModeSwitches(editing),
    createFoldedForm("Settings for every row", editing),
    createForm(catalog.batch_controls, { values: state.options, inherited: () => ({}), onChange: refresh }),
  ];
  const chosen = h("span", { class: "muted" }, "No file yet");
  const start = button("Run file", () => alert.attempt(run), { class: "primary" });
  const stop = button("Stop", () => channel.stop(), { disabled: true });
  const [bar, status, link] = [
    h("progress", { "aria-label": "Rows done" }),
    h("span", { role: "status" }),
    h("a", { class: "download" }, "Download"),
  ];
  const results = h("div");
  const fileNotes = h("ul", { class: "notes" });
  const outcome = h(
    "div",
    { class: "panel", hidden: true },
    h("div", { class: "row" }, bar, status, link),
    fileNotes,
    results,
  );

  function refresh() {
    for (const part of parts) part.refresh();
    remember("batch", state);
  }

  async function choose(file) {
    const most = catalog.limits.upload_bytes;
    if (file.size > most) throw new Error(`${file.name} is over the limit of ${Math.round(most / 1e6)} MB.`);
    start.disabled = true;
    try {
      ({ path } = await channel.upload(file));
      replace(chosen, file.name);
    } finally {
      start.disabled = !stop.disabled;
    }
  }

  function showRows(rows) {
    const cells = rows.map(({ id, prompt, text, finish_reason, notes }) =>
      h(
        "tr",
        {},
        h("th", { scope: "row" }, id),
        h("td", { class: "prose-cell" }, prompt),
        h(
          "td",
          { class: "prose-cell" },
          text,
          h(
            "ul",
            { class: "notes" },
            notes.map((note) => h("li", {}, note)),
          ),
        ),
        h("td", {}, finish_reason),
      ),
    );
    const note = h("p", { class: "muted" }, "The first rows of this run, shortened. The download has them all.");
    replace(results, table(["id", "Prompt", "Answer", "Ended by"], cells, { class: "results" }), note);
  }

  async function run() {
    if (!path) throw new Error("Choose a file first.");
    const rows = [];
    let isFinished = false;
    [start.disabled, stop.disabled] = [true, false];
    try {
      await channel.stream({ ...state, path }, (update) => {
        Object.assign(bar, { max: update.total, value: update.done });
        replace(status, update.text);
        replace(
          fileNotes,
          update.notes.map((note) => h("li", {}, note)),
        );
        [outcome.hidden, link.hidden, isFinished] = [false, !update.file, update.done === update.total];
        if (update.file)
          Object.assign(link, {
            href: `gradio_api/file=${encodeURI(update.file)}`,
            download: update.file.split(/[\\/]/).pop(),
          });
        if (!rows.length) replace(results);
        if (!update.rows.length || rows.length > MOST_SHOWN) return;
        rows.push(...update.rows.slice(0, MOST_SHOWN));
        showRows(rows.sort((one, other) => one.index - other.index));
      });
      if (!isFinished) status.append(". Stopped; run the file again to resume.");
    } finally {
      [start.disabled, stop.disabled] = [false, true];
    }
  }

  const format = select(
    "Results as",
    catalog.batch_endings.map((ending) => [ending, ending]),
    state.ending,
    (ending) => {
      state.ending = ending;
      refresh();
    },
  );
  const picker = fileButton("Choose a file", catalog.readable_endings.join(), (file) =>
    alert.attempt(() => choose(file)),
  );
  const help =
    "Text with a prompt on each line, JSONL, JSON, CSV, TSV, Excel or Parquet. A column named like a setting sets it for its row.";
  replace(
    root,
    h(
      "div",
      { class: "panel" },
      h("div", { class: "row" }, picker, chosen, h("span", { class: "row push" }, format, start, stop)),
      h("p", { class: "muted" }, help),
      parts[0].element,
      parts[1].element,
      h("details", { class: "fold" }, h("summary", {}, "Encoding, column, rows and passages"), parts[2].element),
    ),
    alert.element,
    outcome,
  );
  root.classList.add("narrow", "stacked");
  onCatalog(refresh);
  refresh();
}
