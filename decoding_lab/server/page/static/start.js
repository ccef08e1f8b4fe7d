// Mounts one tab in its Gradio component.

import { catalog, onCatalog, refreshCatalog } from "./catalog.js";
import { createChannel } from "./channel.js";
import { replace } from "./dom.js";

let firstCatalog;

onCatalog(() => replace(document.getElementById("loaded-model"), catalog.model_line));

export async function start(name, component) {
  const root = component.element.querySelector(".lab");
  const channel = createChannel(component);
  try {
    firstCatalog ??= refreshCatalog(channel);
    const [tab] = await Promise.all([import(`./${name}.js`), firstCatalog]);
    tab.mount(root, channel);
  } catch (error) {
    replace(root, `The page could not start: ${error.message}`);
    throw error;
  }
}
