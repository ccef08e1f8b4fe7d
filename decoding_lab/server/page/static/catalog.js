// What the server offers: its models, the definitions of the settings, examples and limits.

export const catalog = /** @type {Catalog} */ ({});
const listeners = [];

/** @param {() => void} listener */
export const onCatalog = (listener) => listeners.push(listener);

/** @param {Channel} channel */
export async function refreshCatalog(channel) {
  Object.assign(catalog, await channel.ask("catalog"));
  for (const listener of listeners) listener();
}

/** @param {Values} settings */
export const modelOf = (settings) =>
  catalog.models[settings.use_model ?? catalog.defaults.use_model] ?? catalog.models.base;

/** The defaults on the model that `settings` choose. @param {Values} settings @returns {Values} */
export const defaultsFor = (settings) => ({ ...catalog.defaults, ...modelOf(settings).defaults });

/** @param {Values} settings @returns {Values} */
export const laneDefaultsFor = (settings) => ({ ...defaultsFor(settings), ...catalog.lane_defaults });

/** The tests of conditions.py, for values that may still be text. */
const TESTS = {
  is_on: (subject) => Boolean(subject) && Number(subject) !== 0,
  is_not: (subject, value) => (typeof value === "number" ? Number(subject) : subject) !== value,
  is_at_most: (subject, value) => Number(subject) <= value,
  includes: (subject, value) => Boolean(subject?.includes(value)),
};

/** Whether a control can have an effect beside the other settings. @param {Control} control @param {Values} settings */
export function applies(control, settings) {
  const known = { ...modelOf(settings).facts, ...settings };
  return control.needs.every(({ subject, test, value }) => TESTS[test](known[subject], value));
}

/** @param {string} name */
export const controlOf = (name) =>
  [...catalog.controls, ...catalog.argument_controls].find((control) => control.name === name);
