// The header: the whole server's figures, from its metrics.

import { readMetrics } from "./api.js";
import { count, rate, write } from "./figures.js";

const POLL_MS = 250;
const RATE_WINDOW_MS = 1000;
const CHART_MS = 60_000;

const find = (id) => document.getElementById(id);
let samples = []; // {ms, tokens: the server's total so far, rate}

export async function watchServer() {
  for (;;) {
    if (!document.hidden) await readMetrics().then(show, showOffline);
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
}

function show(metrics) {
  const [ms, tokens] = [performance.now(), metrics.generation_tokens_total];
  if (tokens < samples.at(-1)?.tokens) samples = []; // the server has restarted
  const base = samples.findLast((sample) => ms - sample.ms >= RATE_WINDOW_MS) ?? samples[0];
  const now = { ms, tokens, rate: ms > base?.ms ? (1000 * (tokens - base.tokens)) / (ms - base.ms) : 0 };
  samples = [...samples.filter((sample) => ms - sample.ms <= CHART_MS), now];

  find("top").classList.remove("offline");
  write(find("model"), metrics.model.split("/").findLast(Boolean));
  find("model").title = metrics.model;
  write(find("rate"), rate(now.rate));
  write(find("running"), count(metrics.num_requests_running));
  write(find("waiting"), count(metrics.num_requests_waiting));
  write(find("cache"), `${rate(100 * metrics.kv_cache_usage_perc)}%`);
  drawChart(ms);
}

function showOffline() {
  find("top").classList.add("offline");
  write(find("model"), "The server cannot be reached");
  for (const id of ["rate", "running", "waiting", "cache"]) write(find(id), "–");
}

function drawChart(now) {
  const peak = Math.max(...samples.map((sample) => sample.rate));
  const x = (sample) => 1 - (now - sample.ms) / CHART_MS;
  const line = samples.map((sample) => `${x(sample)},${1 - sample.rate / (peak || 1)}`).join(" ");
  find("chart").querySelector("polyline").setAttribute("points", line);
  find("chart").querySelector("polygon").setAttribute("points", `${x(samples[0])},1 ${line} 1,1`);
  write(find("peak"), peak ? `peak ${rate(peak)}` : "last minute");
}
