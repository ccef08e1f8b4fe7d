// What the server sends. records.py, channel.py and catalog.py are the other side.

/** Settings or flags by name. A value that was typed is still text. */
// biome-ignore lint/suspicious/noExplicitAny: the server defines the settings, and checks them
type Values = Record<string, any>;

interface Candidate {
  id: number;
  text: string;
  logprob: number;
  negative_logprob: number | null;
  guided_logprob: number | null;
  draft_logprob: number | null;
  final_probability: number;
  removed_by: string | null;
  pushed_out_by?: string;
  stages?: Record<string, number>;
  references?: Record<string, number>;
}

interface Token extends Candidate {
  top: Candidate[];
  promoted: Candidate[];
  entropy: number;
  runner_up: number | null;
  margin: number | null;
  origin: "target" | "draft" | "correction" | "bonus" | "prefix";
  seconds: number;
  round: number;
  draft_length: number;
  rejected: { id: number; text: string }[];
  is_end?: boolean;
}

interface Figure {
  label: string;
  value: number | null;
  text: string | null;
}

interface LabRecord {
  prompt?: string;
  messages?: { role: string; content: string }[];
  text: string;
  token_ids: number[];
  tokens?: Token[];
  finish_reason: "stop" | "length" | "cancelled" | "error" | null;
  error?: string;
  model: Values;
  settings: Values;
  warnings: string[];
  stats: { drafted: number; shared_engine: boolean };
  /** Worked out by the server, and not saved. */
  shown: {
    figures: Record<"speed" | "first" | "tokens" | "acceptance" | "per_pass", Figure>;
    summary: string;
    model: string;
    vocabulary: unknown[];
  };
}

interface Condition {
  subject: string;
  test: "is_on" | "is_not" | "is_at_most" | "includes";
  value: unknown;
}

interface Control {
  name: string;
  label?: string;
  help: string;
  kind: "short" | "wide" | "text" | "lines" | "switch" | "apart";
  choices: string[] | null;
  /** What the empty choice is called. */
  blank?: string;
  needs: Condition[];
  group: string;
  keeps_tokens: boolean;
}

interface Catalog {
  model_line: string;
  models: Record<string, { label: string; defaults: Values; facts: Values; presets: Record<string, Values> }>;
  processors: Record<string, string>;
  facts: [string, string][];
  controls: Control[];
  argument_controls: Control[];
  defaults: Values;
  lane_defaults: Values;
  examples: (Setup & { name: string })[];
  batch_controls: Control[];
  batch_endings: string[];
  readable_endings: string[];
  flag_controls: Control[];
  extra_model_controls: Control[];
  extra_models: { flags: Values; label: string; memory: string }[];
  flag_defaults: Values;
  flags: Values;
  loading_note: string;
  limits: { lanes: number; file_bytes: number; upload_bytes: number };
  comparison_format: number;
}

/** What is to be compared. */
interface Setup {
  prompt: string;
  shared: Values;
  lanes: Values[];
}

interface Comparison {
  lanes: LabRecord[];
  kept: (string | null)[];
  sweep: Sweep | null;
}

interface Sweep {
  setting: string;
  records: LabRecord[];
}

/** A form edits `values` in place, over what `inherited` gives. */
interface Editing {
  values: Values;
  inherited: () => Values;
  onChange: () => void;
  /** The settings of each place where the values are used. */
  uses?: () => Values[];
}

interface Lane {
  record: LabRecord | null;
  /** Its settings, and those worth naming on its card. */
  describe: () => { settings: Values; named: Values };
  kept?: string | null;
  status?: string | null;
  editor?: HTMLElement;
  isStale?: () => boolean;
  actions?: () => { text: string; sign?: string; run: () => void; disabled: boolean }[];
}

/** One lane in the inspector. */
interface Side {
  number: number;
  record: LabRecord;
  index: number;
  branch?: (index: number, token: number) => void;
}

type Channel = ReturnType<typeof import("./channel.js").createChannel>;
