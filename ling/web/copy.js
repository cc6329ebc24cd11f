// The copy buttons of code blocks.

const CONFIRM_MS = 1500;

export async function copyCode(button) {
  const code = button.closest("figure").querySelector("code").textContent.replace(/\n$/, "");
  button.dataset.result = await copy(code).then(() => "Copied", () => "Not allowed");
  setTimeout(() => delete button.dataset.result, CONFIRM_MS);
}

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // A page from another machine over plain HTTP has only the older way.
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill);
  const copied = document.execCommand("copy");
  document.removeEventListener("copy", fill);
  if (!copied) throw new Error("The browser refused to copy.");
}
