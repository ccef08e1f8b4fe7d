// The Models tab.

import { catalog, onCatalog, refreshCatalog } from "./catalog.js";
import { button, createAlert, facts, h, replace, table } from "./dom.js";
import { createForm } from "./form.js";

/** @param {HTMLElement} root @param {Channel} channel */
export function mount(root, channel) {
  const mayLoad = catalog.flag_controls.length > 0;
  const [current, extras] = [h("div", { class: "panel" }), h("div")];
  const [flags, added] = [{ ...catalog.flags }, {}];
  const loadedExtras = () => catalog.extra_models.map((model) => model.flags);

  /** A place where one kind of change shows its progress or its error. */
  function createOutcome() {
    const [alert, progress] = [createAlert(), h("div", { class: "row", role: "status" })];
    const show = ({ text, isDone }) => replace(progress, !isDone && h("progress", { "aria-label": "Loading" }), text);
    const submit = (asked, load, onDone = () => {}) =>
      alert.attempt(async () => {
        disableButtons(true);
        try {
          await channel.stream({ flags: asked, load }, show);
          onDone();
        } catch (error) {
          replace(progress);
          throw error;
        } finally {
          disableButtons(false);
          await refreshCatalog(channel);
        }
      });
    return { elements: [progress, alert.element], submit };
  }

  function disableButtons(isDisabled) {
    for (const control of root.querySelectorAll("button")) control.disabled = isDisabled;
  }

  const [replacing, changingExtras] = [createOutcome(), createOutcome()];
  const setExtras = (extra_model, onDone) => changingExtras.submit({ ...catalog.flags, extra_model }, true, onDone);

  function addExtra() {
    setExtras([...loadedExtras(), added], () => {
      for (const name of Object.keys(added)) delete added[name];
      extraForm.refresh();
    });
  }

  function showCurrent() {
    replace(current, h("h3", {}, "Loaded now"), facts(catalog.facts));
    const rows = catalog.extra_models.map(({ flags: { name }, label, memory }) => {
      const remove = () => setExtras(loadedExtras().filter((model) => model.name !== name));
      const action = mayLoad && button("Remove", remove, { "aria-label": `Remove ${name}` });
      return h("tr", {}, h("th", { scope: "row" }, name), h("td", {}, label), h("td", {}, memory), h("td", {}, action));
    });
    replace(extras, rows.length > 0 && table(["Name", "Weights", "Memory", ""], rows, { class: "results" }));
  }

  const form = createForm(catalog.flag_controls, {
    values: flags,
    inherited: () => catalog.flag_defaults,
    onChange: () => form.refresh(),
  });
  const extraForm = createForm(catalog.extra_model_controls, {
    values: added,
    inherited: () => ({}),
    onChange: () => extraForm.refresh(),
  });
  const submit = (load) => () => replacing.submit({ ...flags, extra_model: loadedExtras() }, load);
  const adding = h(
    "details",
    { class: "fold" },
    h("summary", {}, "Add a model"),
    extraForm.element,
    h("div", { class: "row" }, button("Add", addExtra, { class: "primary" })),
  );
  replace(
    root,
    current,
    (mayLoad || catalog.extra_models.length > 0) &&
      h(
        "div",
        { class: "panel", id: "extra-models" },
        h("h3", {}, "Extra models"),
        h("p", { class: "muted" }, "These stay loaded beside the base, and each lane can pick one."),
        extras,
        mayLoad && adding,
        changingExtras.elements,
      ),
    h(
      "div",
      { class: "panel", id: "base-model" },
      h("h3", {}, "Load another base"),
      h("p", { class: "muted" }, catalog.loading_note),
      mayLoad && [
        form.element,
        h(
          "div",
          { class: "row" },
          button("Load", submit(true), { class: "primary" }),
          button("Check without loading", submit(false)),
        ),
      ],
      replacing.elements,
    ),
  );
  root.classList.add("narrow", "stacked", "models");
  onCatalog(showCurrent);
  showCurrent();
}
