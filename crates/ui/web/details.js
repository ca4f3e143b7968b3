// The panel that explains a flow, a box or a line.

import { byId, el, fill, sync } from "./dom.js";
import {
  count,
  facts,
  fullName,
  KINDS,
  makeCopy,
  sentence,
  timeOfDay,
  trouble,
  verdictTag,
} from "./parts.js";

/** @import { End, Offer, Policy, Row, Tally, Tile } from "./api.js" */
/** @import { Child } from "./dom.js" */
/** @import { Piece } from "./map.js" */

/**
 * A part of the panel. It is drawn again only when `shows` changes, so the others keep their focus and selected text.
 * @typedef {{name: string, shows: unknown, draw: () => Child[]}} Section
 */

const panel = byId("details");
/** @type {Element | null} */
let opener = null;
let shownSubject = "";

/**
 * @template Shown
 * @param {string} name
 * @param {Shown} shows
 * @param {(shows: Shown) => Child[]} draw
 * @returns {Section}
 */
const section = (name, shows, draw) => ({ name, shows, draw: () => draw(shows) });

/** @param {End} end */
const nameOf = (end) => end.name || end.address;

/** @param {Row} row */
const endsOf = (row) => `${nameOf(row.source)} → ${nameOf(row.destination)}`;

/** @param {string[]} words */
const tags = (words) => words.length > 0 && el("span.tags", ...words.map((word) => el("code", word)));

/** @param {Policy} policy */
const policyItem = (policy) => el("span", el("span.faint", `${policy.kind} `), el("code", fullName(policy)));

/**
 * @param {string} title
 * @param {End} end
 */
function describeEnd(title, end) {
  const host = end.address.includes(":") ? `[${end.address}]` : end.address;
  const pairs = facts([
    ["Name", fullName(end)],
    ["Workload", end.workload],
    ["Address", end.port > 0 ? `${host}:${end.port}` : end.address],
    ["Node", end.node],
    ["Labels", tags(end.labels)],
  ]);
  return [el("h3", title), pairs];
}

/**
 * @param {Offer | null} offer
 * @returns {Child[]}
 */
function describeRule(offer) {
  if (!offer) return [];
  if ("whyNot" in offer) return [el("h3", "No rule to add"), sentence(offer.whyNot)];
  const copy = el("button.plain", "Copy");
  makeCopy(copy, () => offer.yaml);
  return [el("div.heading", el("h3", "The rule that would allow it"), copy), el("pre", offer.yaml)];
}

/**
 * @param {Row} row
 * @param {boolean} isMended
 */
function describeFlow(row, isMended) {
  const why = isMended ? null : row.explanation;
  const policies = row.explanation?.policies ?? [];
  const tone = row.verdict === "dropped" ? "bad" : "warn";
  return [
    section("cause", why && { tone, cause: why.cause, fix: why.fix }, (it) => [
      it && trouble(tone, it.cause, it.fix),
    ]),
    section("rule", why?.rule ?? null, describeRule),
    section("flow", [row.uuid, row.id, isMended], () => [
      el("h3", "Flow"),
      facts([
        ["Cause", isMended && (row.explanation?.cause ?? "")],
        ["Policies", policies.length > 0 && el("span.tags", ...policies.map(policyItem))],
        ["Service", row.service && fullName(row.service)],
        ["Dialled", row.frontend],
        ["What", row.summary],
        ["Seen on", row.node],
        ["Time", new Date(row.time).toLocaleString("en-GB")],
      ]),
      ...describeEnd("Source", row.source),
      ...describeEnd("Destination", row.destination),
    ]),
  ];
}

/**
 * @param {Tally} tally
 * @param {string} ports In words.
 */
function describeTally({ connections, drops, latestDrop }, ports) {
  const numbers = [`${count(connections, "connection")} begun`, drops > 0 && count(drops, "drop"), ports];
  const summary = section("tally", numbers.filter(Boolean).join(" · "), (text) => [el("p.faint", text)]);
  if (!latestDrop) return [summary];
  const [isMended, time] = [drops === 0, timeOfDay(latestDrop.time)];
  const heading = section("drop", [isMended, time, endsOf(latestDrop)], () => [
    isMended &&
      el("div.trouble.good", sentence(`connections get through again. The last drop was at ${time}.`)),
    el("h3", `Latest drop · ${time}`),
    el("p", endsOf(latestDrop)),
  ]);
  return [summary, heading, ...describeFlow(latestDrop, isMended)];
}

/**
 * @param {string} subject What the panel is about. While that stays, the user's place in it does too.
 * @param {() => Child[]} heading
 * @param {Section[]} sections
 */
function show(subject, heading, sections) {
  const create = () => el("div");
  sync(
    byId("details-body"),
    [section("heading", subject, heading), ...sections],
    ({ name }) => name,
    create,
    (element, { draw }) => fill(element, ...draw()),
  );
  if (subject === shownSubject) return;
  shownSubject = subject;
  if (!panel.contains(document.activeElement)) opener = document.activeElement;
  panel.hidden = false;
  panel.scrollTop = 0;
  // By keyboard the panel is many stops away. Escape leads back.
  if (opener?.matches(":focus-visible:not(input, select)")) panel.focus();
}

/** @param {Row} row */
export function explainFlow(row) {
  show(row.uuid, () => [verdictTag(row.verdict), el("h2", endsOf(row))], describeFlow(row, false));
}

/**
 * @param {Piece} piece
 * @param {(box: Tile) => void} focusOn
 */
export function explainPiece(piece, focusOn) {
  if ("edge" in piece) {
    const { edge, from, to } = piece;
    const heading = () => [el("span.faint", "Connections"), el("h2", `${from.name} → ${to.name}`)];
    show(`${edge.from} ${edge.to}`, heading, describeTally(edge.tally, edge.tally.ports.join(", ")));
    return;
  }
  const { box } = piece;
  const heading = () => {
    const focus = el("button.link", "Show only its connections");
    focus.onclick = () => focusOn(box);
    const kind = KINDS[box.kind].title + (box.namespace ? ` in ${box.namespace}` : "");
    return [el("span.faint", kind), el("h2", box.name), focus];
  };
  show(
    box.id,
    heading,
    describeTally(box.tally, box.serves.length > 0 ? `serves ${box.serves.join(", ")}` : ""),
  );
}

/**
 * @param {string} title
 * @param {string} why
 */
export function explainGone(title, why) {
  show(`gone ${title}`, () => [el("h2", title), el("p.faint", why)], []);
}

export function closeDetails() {
  const hadFocus = panel.contains(document.activeElement);
  [panel.hidden, shownSubject] = [true, ""];
  if (hadFocus && (opener instanceof HTMLElement || opener instanceof SVGElement)) opener.focus();
}
