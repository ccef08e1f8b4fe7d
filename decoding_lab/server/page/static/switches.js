// What a lane shows without unfolding: its model, its modes, and the plug-in's processors.

import { catalog } from "./catalog.js";
import { checkbox, h, replace, select } from "./dom.js";
import { same } from "./figures.js";
import { assign, createForm } from "./form.js";

const USUAL_GUIDANCE = 1.5;

/** @param {Editing} editing */
export function createModeSwitches(editing) {
  const { values, inherited, onChange } = editing;
  const current = () => ({ ...inherited(), ...values });
  const chosen = () => current().logits_processors ?? [];
  const row = h("div", { class: "row" });
  const element = h("div", { class: "switches" });
  let offered, argumentForm;
  /** @type {(() => void)[]} */
  let updates = [];

  function set(name, value) {
    assign(values, name, value, inherited());
    onChange();
  }

  function setProcessor(name, isOn) {
    values.logits_processors = isOn ? [...chosen(), name] : chosen().filter((other) => other !== name);
    if (same(values.logits_processors, inherited().logits_processors ?? [])) delete values.logits_processors;
    if (!isOn) for (const key of Object.keys(values)) if (key.startsWith(`${name}.`)) delete values[key];
    onChange();
  }

  function toggle(text, isOn, onchange, attributes) {
    const label = checkbox(text, false, onchange, attributes);
    updates.push(() => Object.assign(label.control, { checked: Boolean(isOn()) }));
    return label;
  }

  function modelMenu(names) {
    const options = names.map((name) => [name, name in catalog.models ? name : `${name} (not loaded)`]);
    const label = select("Model", options, current().use_model, (name) => set("use_model", name));
    updates.push(() =>
      Object.assign(label.control, {
        value: current().use_model,
        title: catalog.models[current().use_model]?.label ?? "",
      }),
    );
    return label;
  }

  function refresh() {
    // A model or a processor that is gone stays in view while it is chosen, so that it can be changed.
    const models = [...new Set([...Object.keys(catalog.models), current().use_model])];
    const processors = [...new Set([...Object.keys(catalog.processors), ...chosen()])];
    const toOffer = [models, processors, Object.keys(catalog.models), catalog.argument_controls];
    if (!same(offered, toOffer)) {
      [offered, updates, argumentForm] = [toOffer, [], createForm(catalog.argument_controls, editing)];
      replace(element, row, argumentForm.element);
      replace(
        row,
        models.length > 1 && modelMenu(models),
        toggle(
          "Guidance",
          () => Number(current().guidance_scale) !== 1,
          (on) => set("guidance_scale", on ? USUAL_GUIDANCE : 1),
        ),
        toggle(
          "Speculation",
          () => current().speculative_sampling,
          (on) => set("speculative_sampling", on),
        ),
        processors.map((name) =>
          toggle(
            name,
            () => chosen().includes(name),
            (on) => setProcessor(name, on),
            { title: catalog.processors[name] },
          ),
        ),
      );
    }
    for (const update of updates) update();
    argumentForm.refresh();
    argumentForm.element.hidden = !argumentForm.element.querySelector("fieldset:not([hidden])");
  }
  refresh();
  return { element, refresh };
}
