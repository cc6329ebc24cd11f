// A box for writing a prompt.

export function onPrompt(form, send) {
  const box = form.querySelector("textarea");
  box.addEventListener("keydown", (event) => {
    // An input method's Enter only picks a word. Safari shows that by the key code alone.
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
    event.preventDefault();
    form.requestSubmit();
  });
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    const prompt = box.value.toWellFormed();
    if (!prompt.trim()) return;
    box.value = "";
    send(prompt);
  });
}
