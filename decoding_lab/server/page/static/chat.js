// The Chat tab.

import { defaultsFor, onCatalog } from "./catalog.js";
import { grow, markStopped } from "./channel.js";
import { button, createAlert, h, replace } from "./dom.js";
import { modeName, notesOn } from "./figures.js";
import { createFoldedForm } from "./form.js";
import { recall, remember } from "./remembered.js";
import { createModeSwitches } from "./switches.js";

/** @param {LabRecord} record */
const speedLine = ({ settings, shown }) =>
  [modeName(settings), settings.use_model !== "base" && settings.use_model, shown.summary].filter(Boolean).join(" · ");

/** @param {HTMLElement} root @param {Channel} channel */
export function mount(root, channel) {
  const settings = recall("chat")?.settings ?? {};
  let turns = []; // {role, content}; an answer also has its `html` and `record`
  let forgotten = { turns: 0, notice: null };
  let isBusy = false;

  const alert = createAlert();
  const options = {
    values: settings,
    inherited: () => ({ ...defaultsFor(settings), with_prompt: true }),
    onChange: refreshSettings,
  };
  const parts = [createModeSwitches(options), createFoldedForm("System prompt, negative prompt and settings", options)];
  const log = h("div", { class: "log", role: "log", "aria-label": "Conversation", tabindex: 0 });
  const input = h("textarea", {
    rows: 2,
    "aria-label": "Message",
    placeholder: "Say something. Shift+Enter starts a new line.",
  });
  const send = button("Send", () => alert.attempt(sendMessage), { class: "primary" });
  const stop = button("Stop", () => channel.stop());
  const lastQuestion = () => turns.findLastIndex(({ role }) => role === "user");
  const history = [
    button("Retry", () => alert.attempt(() => answer(turns.slice(0, lastQuestion() + 1)))),
    button("Undo", () => {
      input.value ||= turns[lastQuestion()].content;
      shorten(lastQuestion());
    }),
    button("Clear", () => shorten(0)),
  ];
  input.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    send.click();
  });

  function refreshSettings() {
    for (const part of parts) part.refresh();
    remember("chat", { settings });
  }

  function shorten(length) {
    turns = turns.slice(0, length);
    forgotten = { turns: 0, notice: null };
    show();
  }

  function edit(index, element) {
    const { role, content } = turns[index];
    const field = h("textarea", { rows: 4, "aria-label": "Edited message" }, content);
    const apply = async () => {
      const edited = { role, content: field.value };
      if (role === "user") return answer([...turns.slice(0, index), edited]);
      turns[index] = { ...edited, html: await channel.ask("markdown", edited.content) };
      show();
    };
    const confirm = button(role === "user" ? "Save and answer" : "Save", () => alert.attempt(apply), {
      class: "primary",
    });
    replace(element, field, h("div", { class: "row" }, confirm, button("Cancel", show))).classList.add("editing");
    field.focus();
  }

  function bubble(turn, index) {
    const { role, content, html, record } = turn;
    const body = h("div", { class: "body" }, content);
    if (html != null) body.innerHTML = html; // from markdown.py, which escapes all HTML
    const thinking = body.querySelector("details");
    if (thinking) {
      thinking.open = turn.isUnfolded;
      thinking.querySelector("summary").addEventListener("click", () => (turn.isUnfolded = !thinking.open));
    }
    const element = h("article", {
      class: `turn ${role}${index < forgotten.turns ? " forgotten" : ""}`,
      "aria-label": role,
    });
    const editButton = !isBusy && button("Edit", () => edit(index, element), { class: "quiet" });
    const notes =
      record &&
      h(
        "ul",
        { class: "notes" },
        notesOn(record).map((note) => h("li", {}, note)),
      );
    return replace(
      element,
      body,
      h("footer", { class: "row" }, record && h("span", {}, speedLine(record)), editButton),
      notes,
    );
  }

  function show() {
    const bubbles = turns.map(bubble);
    if (forgotten.notice)
      bubbles.splice(forgotten.turns, 0, h("p", { class: "divider", role: "status" }, forgotten.notice));
    replace(log, bubbles).scrollTop = log.scrollHeight;
    for (const control of history) control.disabled = isBusy || !turns.length;
    [send.disabled, stop.disabled] = [isBusy, !isBusy];
  }

  /** The conversation changes only once the server has taken `asked`, so a refusal loses nothing. */
  async function answer(asked, onTaken = () => {}) {
    const reply = { role: "assistant", content: "" };
    const messages = asked.map(({ role, content }) => ({ role, content }));
    isBusy = true;
    [send.disabled, stop.disabled] = [true, false];
    try {
      await channel.stream({ messages, settings }, (update) => {
        const isNew = !reply.record;
        reply.record = grow(reply.record, update.change);
        Object.assign(reply, { content: reply.record.text, html: update.html });
        if (isNew) {
          [turns, forgotten] = [[...asked, reply], update.forgotten];
          onTaken();
          return show();
        }
        const follows = log.scrollHeight - log.scrollTop - log.clientHeight < 60;
        log.lastChild.replaceWith(bubble(reply, turns.length - 1));
        if (follows) log.scrollTop = log.scrollHeight;
      });
    } finally {
      markStopped(reply.record);
      isBusy = false;
      if (reply.record) show();
      else [send.disabled, stop.disabled] = [false, true];
    }
  }

  function sendMessage() {
    const content = input.value;
    return answer([...turns, { role: "user", content }], () => {
      if (input.value === content) input.value = "";
    });
  }

  replace(
    root,
    log,
    alert.element,
    h("div", { class: "ask" }, input, h("div", { class: "go" }, send, stop)),
    h("div", { class: "row" }, parts[0].element, h("span", { class: "row push" }, history)),
    h("div", { class: "panel" }, parts[1].element),
  );
  root.classList.add("narrow");
  onCatalog(refreshSettings);
  show();
}
