// The server's public API. URLs are relative, so that the page also works under a proxy's prefix.

import { createParser } from "./vendor/eventsource-parser.js";

// Over HTTP/1.1 a browser opens six connections to a host, too few for eight streams and the metrics. But the Fetch
// standard keeps requests without credentials on connections of their own, which gives six more. They are the second
// choice, because a proxy's login needs credentials.
const STREAMS_WITH_CREDENTIALS = 4;
const streamsWithCredentials = new Set(); // their abort signals
const METRICS_TIMEOUT_MS = 5000;

export class ApiError extends Error {
  constructor({ message, code, param }) {
    super(message);
    Object.assign(this, { code, param });
  }
}

/** Calls `onChunk` with each chunk of a chat completion, and resolves when the answer is whole. */
export async function streamChat(fields, key, signal, onChunk) {
  const multiplexed = /^h[23]/.test(performance.getEntriesByType("navigation")[0]?.nextHopProtocol);
  const open = [...streamsWithCredentials].filter(({ aborted }) => !aborted).length;
  const withCredentials = multiplexed || open < STREAMS_WITH_CREDENTIALS;
  if (withCredentials) streamsWithCredentials.add(signal);
  try {
    const response = await request("v1/chat/completions", {
      method: "POST",
      headers: { "content-type": "application/json", ...authorization(key) },
      body: JSON.stringify({
        ...fields,
        stream: true,
        stream_options: { include_usage: true, continuous_usage_stats: true },
      }),
      credentials: withCredentials ? "same-origin" : "omit",
      signal,
    });
    await readEvents(response, signal, onChunk);
  } finally {
    streamsWithCredentials.delete(signal);
  }
}

export async function isKeyRefused(key) {
  const failure = await request("v1/models", { headers: authorization(key) }).catch((error) => error);
  return failure.code === "invalid_api_key";
}

/** The model's name, and each metric's value by its name without the prefix. */
export async function readMetrics() {
  const text = await (await request("metrics", { signal: AbortSignal.timeout(METRICS_TIMEOUT_MS) })).text();
  const metrics = {};
  for (const [, name, model, value] of text.matchAll(/^ling:(\w+)\{model_name=("(?:[^"\\]|\\.)*")\} (\S+)$/gm)) {
    metrics[name] = Number(value);
    metrics.model ??= JSON.parse(model);
  }
  return metrics;
}

function authorization(key) {
  return key ? { authorization: `Bearer ${key}` } : {};
}

async function request(url, options) {
  // Without no-store, the browser's cache makes requests for one URL wait for each other.
  const response = await fetch(url, { cache: "no-store", ...options }).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // a proxy's error is not JSON
  throw new ApiError(body?.error?.message ? body.error : { message: `The server answered ${response.status}.` });
}

async function readEvents(response, signal, onChunk) {
  let whole = false;
  const parser = createParser({
    onEvent({ data }) {
      if (data === "[DONE]") return void (whole = true);
      const chunk = JSON.parse(data);
      if (chunk.error) throw new ApiError(chunk.error);
      onChunk(chunk);
    },
  });
  const reader = response.body.getReader();
  const decoder = new TextDecoder();
  for (;;) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    signal.throwIfAborted();
    if (done) break;
    parser.feed(decoder.decode(value, { stream: true }));
  }
  if (!whole) throw new Error("The connection broke before the answer was finished.");
}
