// What is to be compared: a prompt, shared settings, and each lane's own.

import { applies, catalog, controlOf } from "./catalog.js";
import { question, same } from "./figures.js";

const pick = (settings, keep) => Object.fromEntries(Object.entries(settings).filter(([name, value]) => keep(name, value)));

/**
 * Each lane's request. A shared setting goes to the lanes where it applies. One that applies in
 * none goes to all, so that the server says why it has no effect.
 */
export function laneRequests(shared, lanes) {
  const resolved = lanes.map((own) => ({ ...catalog.defaults, ...shared, ...own }));
  const appliesIn = (name, settings) => !controlOf(name) || applies(controlOf(name), settings);
  const isIdle = (name) => !resolved.some((settings) => appliesIn(name, settings));
  return lanes.map((own, index) => ({ ...pick(shared, (name) => appliesIn(name, resolved[index]) || isIdle(name)), ...own }));
}

/** The settings of a lane's request that are worth naming on its card. */
export const notable = (request, own) =>
  pick(request, (name) => name !== "speculative_sampling" && (name in own || controlOf(name)?.group === "Guidance"));

/** The setup that repeats `records`. */
export function setupOf(records) {
  const unusual = records.map(({ settings }) =>
    pick(settings, (name, value) => value != null && controlOf(name) && !same(value, catalog.defaults[name])),
  );
  const isCommon = (name) => unusual.every((settings) => same(settings[name], unusual[0][name]));
  return {
    prompt: question(records[0]),
    shared: pick(unusual[0], isCommon),
    lanes: unusual.map((settings) => pick(settings, (name) => !isCommon(name))),
  };
}
