// Words and small elements that several views share.

import { byId, el, fill, svg, sync } from "./dom.js";

/** @import { Place, Problem, Row } from "./api.js" */
/** @import { Child } from "./dom.js" */

const GLOBE = "M8 2a6 6 0 1 0 0 12A6 6 0 0 0 8 2ZM2 8h12M8 2c-3 3.5-3 8.5 0 12 3-3.5 3-8.5 0-12";

/** @type {Record<Place["kind"], {title: string, outline: string}>} */
export const KINDS = {
  workload: { title: "Workload", outline: "M8 1.8l5.4 3v6.4L8 14.2l-5.4-3V4.8ZM2.6 4.8 8 8l5.4-3.2M8 8v6.2" },
  service: { title: "Service", outline: "M2 8h4l4-4h4M6 8l4 4h4M6 8h8" },
  namespace: {
    title: "Namespace",
    outline: "M2.5 2.5h4v4h-4ZM9.5 2.5h4v4h-4ZM2.5 9.5h4v4h-4ZM9.5 9.5h4v4h-4Z",
  },
  nodes: { title: "Host network", outline: "M2 3h12v4H2ZM2 9h12v4H2ZM4.5 5h.1M4.5 11h.1" },
  unknown: { title: "No known pod", outline: "M5.5 6a2.5 2.5 0 1 1 2.5 2.5V10M8 12.5v.1" },
  clients: { title: "Outside the cluster", outline: GLOBE },
  world: { title: "Outside the cluster", outline: GLOBE },
  name: { title: "Outside the cluster", outline: GLOBE },
};

const MOST_NAMED = 5;
const FEEDBACK_MS = 1500;
const VERDICTS = { forwarded: "Forwarded", dropped: "Dropped", audit: "Audit" };
const COMPACT = new Intl.NumberFormat("en", { notation: "compact" });
const CLOCK = new Intl.DateTimeFormat("en-GB", {
  hour: "2-digit",
  minute: "2-digit",
  second: "2-digit",
  fractionalSecondDigits: 3,
});

/** @param {Place["kind"]} kind */
export const icon = (kind) =>
  svg(
    "svg",
    { class: `icon ${kind}`, viewBox: "0 0 16 16", "aria-hidden": "true" },
    svg("path", { d: KINDS[kind].outline }),
  );

/** @param {Row["verdict"]} verdict */
export const verdictTag = (verdict) => el(`span.verdict.${verdict}`, VERDICTS[verdict]);

/** @param {number} time */
export const clock = (time) => CLOCK.format(time);

/** @param {number} time */
export const timeOfDay = (time) => new Date(time).toLocaleTimeString("en-GB");

/** @param {string[]} names */
export const someOf = (names) =>
  names.slice(0, MOST_NAMED).join(", ") +
  (names.length > MOST_NAMED ? ` and ${names.length - MOST_NAMED} more` : "");

/** @param {string} id A place's. */
export const nameIn = (id) => id.split("/").slice(2).join("/");

/**
 * @param {number} number
 * @param {string} noun
 */
export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

/** @param {number} drops */
export const dropBadge = (drops) =>
  drops > 0 && el("span.count.bad", COMPACT.format(drops), el("span.unseen", " dropped"));

/** @param {{namespace: string, name: string}} named */
export const fullName = ({ namespace, name }) => (namespace ? `${namespace}/${name}` : name);

/** @param {[term: string, value: Child][]} pairs Those without a value are left out. */
export const facts = (pairs) =>
  el("dl", ...pairs.flatMap(([term, value]) => (value ? [el("dt", term), el("dd", value)] : [])));

/**
 * Text in which `backticks` mark commands, as in the terminal's messages.
 * @param {string} text
 */
export function sentence(text) {
  // A name such as loadBalancer.pools keeps its case.
  const pieces = text.replace(/^[a-z](?=[a-z]*[ ,:])/, (letter) => letter.toUpperCase()).split("`");
  return el("p", ...pieces.map((piece, index) => (index % 2 ? el("code", piece) : piece)));
}

/**
 * @param {string} tone
 * @param {string} cause
 * @param {string} fix
 */
export const trouble = (tone, cause, fix) =>
  el(`div.trouble.${tone}`, sentence(cause), fix !== "" && el("h4", "Fix"), fix !== "" && sentence(fix));

/**
 * @param {string} id
 * @param {Problem[]} problems
 */
export function showProblems(id, problems) {
  const create = () => el("div");
  sync(byId(id), problems, JSON.stringify, create, (element, { message, fix }) =>
    fill(element, trouble("bad", message, fix)),
  );
}

/**
 * Makes a button put text on the clipboard, and say for a moment how that went.
 * @param {HTMLElement} button
 * @param {() => string} text
 */
export function makeCopy(button, text) {
  const label = button.textContent;
  button.ariaLive = "polite";
  button.onclick = async () => {
    button.textContent = await navigator.clipboard.writeText(text()).then(
      () => "Copied",
      () => "Not copied",
    );
    setTimeout(() => fill(button, label), FEEDBACK_MS);
  };
}
