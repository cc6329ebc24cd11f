// How figures are written.

const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const threeDigits = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });

export function count(value) {
  return value === undefined ? "–" : whole.format(value);
}

export function rate(value) {
  return value < 10 ? value.toFixed(value ? 1 : 0) : count(value);
}

export function duration(ms) {
  if (ms === undefined) return "–";
  return ms < 1000 ? `${count(ms)} ms` : `${threeDigits.format(ms / 1000)} s`;
}

/** Leaves an equal text alone, which spares a layout. */
export function write(element, text) {
  if (element.textContent !== text) element.textContent = text;
}
