// The loops that keep each view fresh, and the words that say whether the page can be believed.

import { ask } from "./api.js";
import { byId, el, fill, say, sync } from "./dom.js";
import { sentence, timeOfDay } from "./parts.js";

/** @import { NodesView, Views } from "./api.js" */

const PERIOD_MS = 1000;
/** A command that is suspended still takes requests, and leaves them waiting. */
const PATIENCE_MS = 5000;

let paused = false;
let answeredAt = Date.now();
/** @type {Map<string, number>} When each view that awaits an answer asked. */
const waiting = new Map();
/** @type {Map<string, string[]>} By the view that says them. */
const notices = new Map();
/** @type {Map<string, string>} By the view that failed. */
const failures = new Map();
let sources = { connected: 0, unreachable: 0 };

/**
 * @param {boolean} isSilent
 * @returns {[words: string, tone: "good" | "warn" | "dropped"]}
 */
function pulse(isSilent) {
  const { connected, unreachable } = sources;
  if (failures.size > 0) return ["Disconnected", "dropped"];
  if (isSilent) return ["Not answering", "dropped"];
  if (paused) return ["Paused", "warn"];
  if (connected === 0) return unreachable > 0 ? ["No flows", "dropped"] : ["Connecting", "warn"];
  return unreachable > 0 ? [`${connected} of ${connected + unreachable} nodes`, "warn"] : ["Live", "good"];
}

function showPulse() {
  const isSilent = Date.now() - Math.max(answeredAt, Math.min(...waiting.values())) > PATIENCE_MS;
  const [words, tone] = pulse(isSilent);
  say("pulse", words);
  byId("pulse").className = `verdict ${tone}`;
  document.body.classList.toggle("stale", isSilent || failures.size > 0);
  byId("traffic").classList.toggle("stale", sources.connected === 0 && sources.unreachable > 0);

  const silence = `\`bootlace ui\` has not answered since ${timeOfDay(answeredAt)}. See whether it is suspended.`;
  const texts = new Set([
    ...(isSilent ? [silence] : []),
    ...failures.values(),
    ...[...notices.values()].flat(),
  ]);
  const create = () => el("div");
  sync(byId("notices"), [...texts], String, create, (element, text) => fill(element, sentence(text)));
}

/** @param {NodesView} view */
export function noteSources({ connected, unreachable }) {
  sources = { connected, unreachable: Object.keys(unreachable).length };
}

export function togglePause() {
  paused = !paused;
  say("pause", paused ? "Resume" : "Pause");
  showPulse();
}

/**
 * Keeps a view fresh, with one request at a time. Returns the function to call when its query may have changed.
 * @template {keyof Views} Name
 * @param {Name} name
 * @param {() => Record<string, string> | false} query False while the view is out of sight.
 * @param {(view: Views[Name], query: Record<string, string>) => string[]} show Returns its notices.
 */
export function poll(name, query, show) {
  let lastAsked = "";
  const refresh = async () => {
    if (waiting.has(name)) return;
    const asked = query();
    lastAsked = JSON.stringify(asked);
    if (!asked) {
      notices.delete(name);
      failures.delete(name);
      return;
    }
    waiting.set(name, Date.now());
    try {
      const view = await ask(name, asked);
      answeredAt = Date.now();
      if (isCurrent()) notices.set(name, show(view, asked));
      failures.delete(name);
    } catch (error) {
      failures.set(name, error instanceof Error ? error.message : String(error));
    }
    waiting.delete(name);
    showPulse();
    if (!isCurrent()) refresh();
  };
  const isCurrent = () => JSON.stringify(query()) === lastAsked;
  const tick = () => paused || document.hidden || refresh();
  setInterval(tick, PERIOD_MS);
  document.addEventListener("visibilitychange", tick);
  return () => isCurrent() || refresh();
}

setInterval(showPulse, PERIOD_MS);
