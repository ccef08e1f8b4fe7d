// What people read off a record.

// In logits. bfloat16 spaces its values 0.125 apart at the size of a typical top logit.
const NEAR_TIE = 0.15;
// Under coupled verification these change the speed or the length, and never a choice of token.
const HARMLESS = /^(speculative_sampling|draft|top_logprobs|max_new_tokens|stop|ignore_eos|prefix_|preset)/;

export const same = (one, other) => JSON.stringify(one) === JSON.stringify(other);
export const question = (record) => record.prompt ?? record.messages?.at(-1)?.content ?? "";
export const percent = (share) =>
  share > 0 && share < 0.001 ? "<0.1%" : `${(share * 100).toFixed(share > 0 && share < 0.0995 ? 1 : 0)}%`;
export const visible = (text) => text.replaceAll(" ", "␣").replaceAll("\n", "↵").replaceAll("\t", "⇥") || "∅";
export const speed = (record) => record?.stats.tokens_per_second ?? null;
export const acceptance = ({ stats }) => (stats.drafted ? stats.accepted / stats.drafted : null);

export function modeName(settings) {
  const isGuided = Number(settings.guidance_scale) !== 1;
  if (!settings.speculative_sampling) return isGuided ? "Guided" : "Plain";
  const drafted = settings.drafter === "lookup" ? "Lookup" : "Speculative";
  return isGuided ? `Guided + ${drafted.toLowerCase()}` : drafted;
}

export function modelName(model) {
  const storage = model.load_in_4bit ? "4-bit" : model.load_in_8bit ? "8-bit" : model.dtype;
  return `${model.base_model}${model.gguf_file ? `/${model.gguf_file}` : ""}${model.lora_model ? ` + ${model.lora_model}` : ""} (${storage})`;
}

/** [name, text] pairs. A lane has a `reference` if it answered the same prompt as the first. */
export function figuresOf(record, reference) {
  const { stats, settings } = record;
  const sampled = stats.new_tokens - (stats.prefix_tokens ?? settings.prefix_token_ids?.length ?? 0);
  const format = (value, write) => (value == null ? "–" : write(value));
  const ratio = speed(record) && speed(reference) ? speed(record) / speed(reference) : null;
  return [
    ["tokens/s", format(speed(record), (value) => value.toFixed(1))],
    [stats.cached_prompt_tokens ? "first, warm" : "first token", format(stats.first_token_seconds, (value) => `${value.toFixed(2)} s`)],
    ["vs lane 1", format(ratio, (value) => `${value.toFixed(2)}×`)],
    ["tokens", String(stats.new_tokens)],
    ["accepted", format(acceptance(record), percent)],
    ["per pass", format(stats.target_passes ? sampled / stats.target_passes : null, (value) => value.toFixed(2))],
  ];
}

export function notesOn(record) {
  const endings = { cancelled: "Stopped.", error: `Failed: ${record.error}` };
  const shared = record.stats.shared_engine && "Timed while other work shared the engine.";
  return [endings[record.finish_reason], shared, ...record.warnings].filter(Boolean);
}

/** The index of the first token at which both have a token, and not the same; or -1. */
export const parting = (record, reference) =>
  record.token_ids.findIndex((id, index) => index < reference.token_ids.length && id !== reference.token_ids[index]);

/** Why two records chose different tokens at `index`. */
export function partingReason(record, reference, index) {
  const [ours, theirs] = [record, reference].map(({ tokens }) => tokens?.[index]);
  if (ours?.origin === "prefix") return "This token was forced, not sampled.";
  const changed = Object.keys(record.settings).filter(
    (name) => name in reference.settings && !HARMLESS.test(name) && !same(record.settings[name], reference.settings[name]),
  );
  if (changed.length) return `The lanes differ in ${changed.join(", ")}.`;
  if (record.settings.verification === "rejection") return "Rejection sampling keeps the distribution, not the text.";
  const isSameModel = ["base_model", "lora_model"].every((name) => record.model[name] === reference.model[name]);
  const ties = [[ours, theirs], [theirs, ours]].filter(
    ([winner, rival]) => rival && winner?.runner_up === rival.id && winner.margin < NEAR_TIE,
  );
  if (isSameModel && ties.length) {
    return `This is only a near tie that rounding decided: the two were ${ties[0][0].margin.toFixed(3)} apart in score.`;
  }
  if (modelName(record.model) !== modelName(reference.model)) return "The lanes ran on different weights.";
  return "The settings agree, so rounding moved a score or the edge of a filter.";
}
