// What is to be compared: a prompt, shared settings, and each lane's own.

import { applies, controlOf, laneDefaultsFor } from "./catalog.js";
import { question, same } from "./figures.js";

const pick = (settings, keep) =>
  Object.fromEntries(Object.entries(settings).filter(([name, value]) => keep(name, value)));

/** Whether a setting has its place among a lane's switches, as the model and a processor's arguments do. */
const isSwitched = (name) => name.includes(".") || controlOf(name)?.kind === "apart";

/**
 * Each lane's request. A shared setting goes to the lanes where it applies. One that applies in
 * none goes to all, so that the server says why it has no effect.
 * @param {Values} shared @param {Values[]} lanes
 */
export function laneRequests(shared, lanes) {
  const resolved = lanes.map((own) => ({ ...laneDefaultsFor({ ...shared, ...own }), ...shared, ...own }));
  const appliesIn = (name, settings) => !controlOf(name) || applies(controlOf(name), settings);
  const appliesNowhere = (name) => !resolved.some((settings) => appliesIn(name, settings));
  return lanes.map((own, index) => ({
    ...pick(shared, (name) => appliesIn(name, resolved[index]) || appliesNowhere(name)),
    ...own,
  }));
}

/** The settings of a lane's request that are worth naming on its card. */
export const notable = (request, own) =>
  pick(
    request,
    (name) =>
      name !== "speculative_sampling" && !isSwitched(name) && (name in own || controlOf(name)?.group === "Guidance"),
  );

/** Each processor's arguments as settings of their own, such as `no_letter.strength`. @param {Values} settings */
function unfolded({ processor_args, ...settings }) {
  const pairs = Object.entries(processor_args ?? {}).flatMap(([processor, values]) =>
    Object.entries(values).map(([name, value]) => [`${processor}.${name}`, value]),
  );
  return { ...settings, ...Object.fromEntries(pairs) };
}

/** The setup that repeats `records`. @param {LabRecord[]} records @returns {Setup} */
export function setupOf(records) {
  const unusual = records.map(({ settings }) =>
    pick(
      unfolded(settings),
      (name, value) =>
        value != null && (controlOf(name) || isSwitched(name)) && !same(value, laneDefaultsFor(settings)[name]),
    ),
  );
  const isCommon = (name) => !isSwitched(name) && unusual.every((settings) => same(settings[name], unusual[0][name]));
  return {
    prompt: question(records[0]),
    shared: pick(unusual[0], isCommon),
    lanes: unusual.map((settings) => pick(settings, (name) => !isCommon(name))),
  };
}
