// Shares the display's frames between the panes, however fast their text arrives.

const PAINTS_A_FRAME = 4; // so eight panes take turns, each at half the frame rate
const waiting = new Set(); // the longest waiting comes first
let frameRequested = false;

/** Calls `paint` once in a coming frame, however often it is asked for until then. */
export function requestPaint(paint) {
  waiting.add(paint);
  if (!frameRequested) requestAnimationFrame(paintFrame);
  frameRequested = true;
}

function paintFrame() {
  const due = [...waiting].slice(0, PAINTS_A_FRAME);
  due.forEach((paint) => waiting.delete(paint));
  frameRequested = waiting.size > 0;
  if (frameRequested) requestAnimationFrame(paintFrame);
  due.forEach((paint) => paint());
}
