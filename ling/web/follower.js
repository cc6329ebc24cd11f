// Keeps a scroller at its end while its content grows, unless the reader has scrolled up.

const NEAR_END_PIXELS = 4;

/** `button` is shown while the end is not followed. Returns a function that follows it again. */
export function followEnd(scroller, button) {
  let following = true;
  let lastTop = 0;

  function jump() {
    scroller.scrollTop = scroller.scrollHeight;
    lastTop = scroller.scrollTop;
  }

  function setFollowing(value) {
    following = button.hidden = value;
  }

  function follow() {
    setFollowing(true);
    jump();
  }

  // Observers run after layout, so the jump forces none.
  const observer = new ResizeObserver(() => following && jump());
  observer.observe(scroller);
  observer.observe(scroller.firstElementChild);

  scroller.addEventListener("scroll", () => {
    const top = scroller.scrollTop;
    if (top === lastTop) return;
    if (scroller.scrollHeight - scroller.clientHeight - top <= NEAR_END_PIXELS) setFollowing(true);
    else if (top < lastTop) setFollowing(false);
    lastTop = top;
  });
  // A jump would cancel the smooth scroll that these begin, before it has moved.
  const leave = () => scroller.scrollTop > 0 && setFollowing(false);
  scroller.addEventListener("wheel", ({ deltaY }) => deltaY < 0 && leave(), { passive: true });
  scroller.addEventListener("keydown", ({ key }) => {
    if (["ArrowUp", "PageUp", "Home"].includes(key)) leave();
    if (key === "End") follow();
  });
  button.addEventListener("click", () => {
    follow();
    scroller.focus();
  });
  return follow;
}
