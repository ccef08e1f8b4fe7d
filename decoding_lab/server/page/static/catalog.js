// What the server offers: its model, the definitions of the settings, examples and limits.

export const catalog = {};
const listeners = [];

export const onCatalog = (listener) => listeners.push(listener);

export async function refreshCatalog(channel) {
  Object.assign(catalog, await channel.ask("catalog"));
  for (const listener of listeners) listener();
}

const CONDITIONS = {
  chat: (settings) => settings.with_prompt,
  sampling: (settings) => Number(settings.temperature) !== 0,
  guidance: (settings) => Number(settings.guidance_scale) !== 1,
  speculation: (settings) => settings.speculative_sampling,
  adaptive: (settings) => Number(settings.draft_k) <= 0,
  adapter: () => catalog.model.lora_model,
  draft: () => catalog.model.draft_base_model,
  draft_adapter: () => catalog.model.draft_lora_model,
  drafted: (flags) => flags.draft_base_model !== "none",
};

/** Whether a control can have an effect beside the other `settings`. */
export const applies = (control, settings) => control.needs.every((need) => (need in CONDITIONS ? CONDITIONS[need](settings) : Number(settings[need])));

export const controlOf = (name) => catalog.controls.find((control) => control.name === name);
