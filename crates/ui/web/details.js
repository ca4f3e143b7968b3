// The panel that explains a flow, a box or a line.

import { byId, el, fill } from "./dom.js";
import { count, facts, fullName, KINDS, trouble, verdictTag } from "./parts.js";

/** @import { Tile, End, Row, Tally } from "./api.js" */
/** @import { Child } from "./dom.js" */
/** @import { Piece } from "./map.js" */

const panel = byId("details");
/** @type {Element | null} */
let opener = null;

/** @param {End} end */
const nameOf = (end) => end.name || end.address;

/** @param {string[]} words */
const tags = (words) => words.length > 0 && el("span.tags", ...words.map((word) => el("code", word)));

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
 * @param {Row} row
 * @returns {Child[]}
 */
function describeFlow(row) {
  const why = row.explanation;
  return [
    why && trouble(row.verdict === "dropped" ? "bad" : "warn", why.cause, why.fix),
    facts([
      ["Policies", tags(why?.policies ?? [])],
      ["Service", row.service && fullName(row.service)],
      ["What", row.summary],
      ["Seen on", row.node],
      ["Time", new Date(row.time).toLocaleString("en-GB")],
    ]),
    ...describeEnd("Source", row.source),
    ...describeEnd("Destination", row.destination),
  ];
}

/**
 * @param {Tally} tally
 * @returns {Child[]}
 */
function describeTally({ connections, drops, ports, latestDrop }) {
  const numbers = [
    `${count(connections, "connection")} begun`,
    drops > 0 && count(drops, "drop"),
    ports.join(", "),
  ];
  const summary = el("p.faint", numbers.filter(Boolean).join(" · "));
  if (!latestDrop) return [summary];
  const ends = `${nameOf(latestDrop.source)} → ${nameOf(latestDrop.destination)}`;
  return [summary, el("h3", "Latest drop"), el("p", ends), ...describeFlow(latestDrop)];
}

/** @param {Piece} piece */
export const titleOf = (piece) => ("box" in piece ? piece.box.name : `${piece.from.name} → ${piece.to.name}`);

/** @param {...Child} children */
function open(...children) {
  fill(byId("details-body"), ...children);
  if (!panel.contains(document.activeElement)) opener = document.activeElement;
  panel.hidden = false;
  panel.scrollTop = 0;
  // By keyboard the panel is many stops away. Escape leads back.
  if (opener?.matches(":focus-visible")) panel.focus();
}

/** @param {Row} row */
export function explainFlow(row) {
  const title = el("h2", `${nameOf(row.source)} → ${nameOf(row.destination)}`);
  open(verdictTag(row.verdict), title, ...describeFlow(row));
}

/**
 * @param {Piece} piece
 * @param {(box: Tile) => void} focusOn
 */
export function explainPiece(piece, focusOn) {
  if ("edge" in piece) {
    open(el("span.faint", "Connections"), el("h2", titleOf(piece)), ...describeTally(piece.edge.tally));
    return;
  }
  const { box } = piece;
  const focus = el("button.link", "Show only its connections");
  focus.onclick = () => focusOn(box);
  const kind = KINDS[box.kind].title + (box.namespace ? ` in ${box.namespace}` : "");
  open(el("span.faint", kind), el("h2", box.name), focus, ...describeTally(box.tally));
}

export function closeDetails() {
  const hadFocus = panel.contains(document.activeElement);
  panel.hidden = true;
  if (hadFocus && (opener instanceof HTMLElement || opener instanceof SVGElement)) opener.focus();
}
