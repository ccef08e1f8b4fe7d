// The Models tab.

import { catalog, onCatalog, refreshCatalog } from "./catalog.js";
import { button, createAlert, facts, h, replace } from "./dom.js";
import { createForm } from "./form.js";

export function mount(root, channel) {
  const alert = createAlert();
  const [current, chooser, progress] = [h("div", { class: "panel" }), h("div"), h("div", { class: "row", role: "status" })];
  const buttons = [
    button("Load", () => alert.attempt(() => submit(true)), { class: "primary" }),
    button("Check without loading", () => alert.attempt(() => submit(false))),
  ];
  const flags = { ...catalog.flags };

  async function submit(load) {
    for (const control of buttons) control.disabled = true;
    try {
      await channel.stream({ flags, load }, ({ text, isDone }) => replace(progress, !isDone && h("progress", { "aria-label": "Loading" }), text));
    } catch (error) {
      replace(progress);
      throw error;
    } finally {
      for (const control of buttons) control.disabled = false;
      await refreshCatalog(channel);
    }
  }

  const showCurrent = () => replace(current, h("h3", {}, "Loaded now"), facts(catalog.facts));
  const form = createForm(catalog.flag_controls, {
    values: flags,
    inherited: () => catalog.flag_defaults,
    onChange: () => form.refresh(),
  });
  if (catalog.flag_controls.length) replace(chooser, form.element, h("div", { class: "row" }, buttons));
  replace(root, current, h("div", { class: "panel" }, h("h3", {}, "Load another"), h("p", { class: "muted" }, catalog.loading_note), chooser, progress, alert.element));
  root.classList.add("narrow", "stacked", "models");
  onCatalog(showCurrent);
  showCurrent();
}
