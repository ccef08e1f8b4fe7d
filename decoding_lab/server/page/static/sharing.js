// Taking results away: as a file to open again, as a page, or as a command.

import { catalog } from "./catalog.js";
import { button, download, h } from "./dom.js";

const largestMb = () => Math.round(catalog.limits.file_bytes / 1e6);

/** @param {Comparison} comparison */
function serialise(comparison) {
  if (!comparison.lanes.length && !comparison.sweep)
    throw new Error("There is nothing to keep yet. Run the lanes first.");
  return JSON.stringify({ format: catalog.comparison_format, ...comparison });
}

/** @param {Comparison} comparison */
export function saveComparison({ lanes, kept, sweep }) {
  const stored = (records) => records.map(({ shown, ...record }) => record);
  const file = new Blob([
    serialise({ lanes: stored(lanes), kept, sweep: sweep && { ...sweep, records: stored(sweep.records) } }),
  ]);
  if (file.size > catalog.limits.file_bytes) {
    throw new Error(`This comparison is over ${largestMb()} MB, and would not open again. Remove a lane.`);
  }
  download("comparison.json", file, "application/json");
}

/** @param {Channel} channel @param {Comparison} comparison */
export async function exportComparison(channel, comparison) {
  const data = serialise(comparison).replaceAll("<", "\\u003c");
  const [before, after] = await channel.ask("export_shell");
  download("comparison.html", before + data + after, "text/html");
}

/** @param {Channel} channel @param {File} file @returns {Promise<Comparison>} */
export async function openComparison(channel, file) {
  if (file.size > catalog.limits.file_bytes) throw new Error(`${file.name} is over the limit of ${largestMb()} MB.`);
  return channel.ask("open_comparison", await file.text()).catch((error) => {
    throw new Error(`${file.name} was not opened. ${error.message}`);
  });
}

/** @param {Channel} channel @param {LabRecord} record @param {HTMLElement} parent */
export async function showSnippets(channel, record, parent) {
  const { tokens, ...brief } = record;
  const snippets = await channel.ask("snippets", { record: brief, address: document.baseURI });
  const blocks = Object.entries(snippets).map(([name, text]) => {
    const field = h("textarea", { readonly: true, rows: 5, "aria-label": name }, text);
    const copy = button(
      "Copy",
      async () => {
        field.select(); // where the page may not use the clipboard, the keyboard still can
        await navigator.clipboard.writeText(text);
        copy.textContent = "Copied";
      },
      { "aria-label": `Copy the ${name}` },
    );
    return h("div", { class: "snippet" }, h("div", { class: "row" }, h("h4", {}, name), copy), field);
  });
  const dialog = h(
    "dialog",
    { "aria-label": "Repeat this lane", onclose: () => dialog.remove() },
    h("h3", {}, "Repeat this lane"),
    blocks,
  );
  dialog.append(button("Close", () => dialog.close()));
  parent.append(dialog);
  dialog.showModal();
}
