// Puts the page together.

import { isKeyRefused } from "./api.js";
import { onPrompt } from "./composer.js";
import { Conversation } from "./conversation.js";
import { watchServer } from "./monitor.js";
import { Pane } from "./pane.js";
import { askForKey, changeSettings, settings, startSettings } from "./settings.js";
import { noteOn } from "./turn.js";

const grid = document.querySelector("#panes");
const countMenu = document.querySelector("#count");
const everyone = document.querySelector("#everyone");
const everyonesBox = everyone.querySelector("textarea");

startSettings();
const panes = Array.from(countMenu.options, ({ value }) => new Pane(new Conversation(Number(value))));
const shown = () => panes.filter((pane) => !pane.element.hidden);
const toAll = (act) => shown().forEach((pane) => act(pane.conversation));

/** A hidden pane keeps its conversation. */
function showPanes(count) {
  panes.forEach((pane, index) => {
    pane.element.hidden = index >= count;
    if (pane.element.hidden) pane.conversation.stop();
  });
  document.body.dataset.panes = countMenu.value = count;
  everyonesBox.placeholder = count > 1 ? `Message to all ${count} chats` : "Message";
}

function onKey(event) {
  if (event.isComposing || document.querySelector("dialog[open]")) return;
  const digit = /^Digit([1-9])$/.exec(event.code)?.[1];
  if (digit && event.ctrlKey && event.shiftKey && !event.altKey) {
    event.preventDefault();
    const box = shown()[digit - 1]?.box;
    (box?.checkVisibility() ? box : everyonesBox).focus();
  } else if (event.key === "Escape") {
    const focused = shown().find((pane) => pane.element.contains(event.target));
    if (focused) focused.conversation.stop();
    else toAll((conversation) => conversation.stop());
  }
}

for (const { conversation, name } of panes) {
  conversation.addEventListener("end", ({ detail: turn }) => {
    document.querySelector("#announcement").textContent = `${name}: ${noteOn(turn) || "answered."}`;
    if (turn.error?.code === "invalid_api_key") askForKey();
  });
}
// Nothing is sent before the saved turns are back, or it would replace them.
const loaded = Promise.all(panes.map((pane) => pane.conversation.load()));
loaded.then(() => grid.append(...panes.map((pane) => pane.element)));
onPrompt(everyone, (prompt) => loaded.then(() => toAll((conversation) => conversation.send(prompt))));

showPanes(settings.panes);
countMenu.addEventListener("change", () => {
  changeSettings({ panes: Number(countMenu.value) });
  showPanes(settings.panes);
});
document.querySelector("#stop-all").addEventListener("click", () => toAll((conversation) => conversation.stop()));
document.querySelector("#clear-all").addEventListener("click", () => toAll((conversation) => conversation.clear()));
document.addEventListener("keydown", onKey);

watchServer();
if (await isKeyRefused(settings.key)) askForKey();
