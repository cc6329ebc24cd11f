// The settings, where they are kept, and their dialog.

import { warn } from "./storage.js";

const NAME = "ling/v1/settings"; // v1 is the version of the format
const KEY_NAME = "ling/v1/key";
const dialog = document.querySelector("#settings");
const keyNeeded = dialog.querySelector("#key-needed");

/** A null temperature or length leaves the choice to the server. */
export const settings = { panes: 2, system: "", temperature: null, length: null, theme: "", key: "" };

export function startSettings() {
  try {
    Object.assign(settings, JSON.parse(localStorage.getItem(NAME)), { key: sessionStorage.getItem(KEY_NAME) ?? "" });
  } catch (error) {
    warn(error);
  }
  document.documentElement.dataset.theme = settings.theme;
  document.querySelector("#open-settings").addEventListener("click", () => open(false));
  field("cancel").addEventListener("click", () => dialog.close());
  dialog.addEventListener("submit", () => {
    const number = (input) => (input.value === "" ? null : input.valueAsNumber);
    changeSettings({
      system: field("system").value,
      temperature: number(field("temperature")),
      length: number(field("length")),
      theme: field("theme").value,
      key: field("key").value.trim(),
    });
  });
}

export function changeSettings(changes) {
  const { key, ...lasting } = Object.assign(settings, changes);
  document.documentElement.dataset.theme = settings.theme;
  try {
    localStorage.setItem(NAME, JSON.stringify(lasting));
    sessionStorage.setItem(KEY_NAME, key); // forgotten with the tab
  } catch (error) {
    warn(error);
  }
}

export function askForKey() {
  if (dialog.open) return;
  open(true);
  field("key").focus();
  field("key").select();
}

function open(forKey) {
  for (const name of ["system", "temperature", "length", "theme", "key"]) field(name).value = settings[name] ?? "";
  keyNeeded.hidden = !forKey;
  keyNeeded.textContent = settings.key ? "The server refused this API key." : "This server needs its API key.";
  dialog.showModal();
}

function field(name) {
  return dialog.querySelector(`[name=${name}]`);
}
