// Conversations in IndexedDB: at these speeds, localStorage would be full in a minute or two.

import { createStore, get, set } from "./vendor/idb-keyval.js";

const store = createStore("ling", "chats");
const keyOf = (number) => `v1/${number}`; // v1 is the version of the format
const otherTabs = new BroadcastChannel("ling/v1");

export async function loadTurns(number) {
  try {
    return (await get(keyOf(number), store)) ?? [];
  } catch (error) {
    warn(error);
    return [];
  }
}

export async function saveTurns(number, turns) {
  try {
    await set(keyOf(number), turns, store);
    otherTabs.postMessage(number);
  } catch (error) {
    warn(error);
  }
}

export function onSavedByAnotherTab(number, listener) {
  otherTabs.addEventListener("message", ({ data }) => data === number && listener());
}

/** Says on the page that the browser's storage is full or forbidden. */
export function warn(error) {
  document.querySelector("#warning").textContent =
    `This browser is not saving the page's data, so a reload will lose it (${error?.message || error?.name}).`;
}
