// A tab's line to the server, over Gradio's own events. The other end is channel.py.

const NO_ANSWER = "The server did not answer. Is it still running?";

export function createChannel({ element, props, trigger, watch, server, upload }) {
  let current = null;

  function end(error) {
    const call = current;
    current = null;
    if (error) call?.reject(new Error(error));
    else call?.resolve();
  }

  watch("value", () => {
    while (current && props.value?.call === current.id && current.next in props.value.recent) {
      const message = JSON.parse(props.value.recent[current.next++]);
      if (message.done) end(message.error);
      else current.receive(message.update);
    }
    if (current && props.value?.call === current.id && Number(Object.keys(props.value.recent)[0]) > current.next) {
      trigger("stop");
      end("Part of the answer was lost on its way here. Run it again.");
    }
  });
  window.addEventListener("lab-failure", (event) => {
    if (event instanceof CustomEvent && element.closest(`#${event.detail}`)) end(NO_ANSWER);
  });

  return {
    upload,
    /** Resolves when the stream ends or is stopped. */
    stream(request, receive) {
      return new Promise((resolve, reject) => {
        current = { id: Math.random().toString(36), next: 0, receive, resolve, reject };
        trigger("submit", { call: current.id, request: JSON.stringify(request) });
      });
    },
    stop() {
      trigger("stop");
      end();
    },
    async ask(name, argument = null) {
      const reply = await server.ask(JSON.stringify({ name, argument })).catch(() => null);
      if (typeof reply !== "string") throw new Error(NO_ANSWER);
      const { answer, error } = JSON.parse(reply);
      if (error) throw new Error(error);
      return answer;
    },
  };
}

/** Adds a streamed change to a record, and returns it. A record's first change is all of it. @param {LabRecord | undefined} record @returns {LabRecord} */
export function grow(record, change) {
  if (!record) return change;
  const { text, token_ids, tokens, ...rest } = change;
  record.text += text;
  record.token_ids.push(...token_ids);
  record.tokens?.push(...tokens);
  return Object.assign(record, rest);
}

/** @param {LabRecord | undefined} record */
export function markStopped(record) {
  if (record) record.finish_reason ??= "cancelled";
}
