// The map: buttons for boxes over an SVG of lines, both placed by the server.

import { byId, el, fill, onActivate, say, svg, sync } from "./dom.js";
import { count, dropBadge, fullName, icon, KINDS, timeOfDay } from "./parts.js";
import { frame } from "./viewport.js";

/** @import { Tile, Edge, MapView } from "./api.js" */
/** @typedef {{box: Tile} | {edge: Edge, from: Tile, to: Tile}} Piece */

/** @type {MapView | undefined} */
let shown;
let shownScope = { focus: "" };
/** @type {Piece | undefined} */
let selected;
/** @type {Piece | undefined} */
let hovered;

/** @param {Edge} edge */
const edgeKey = (edge) => `${edge.from} ${edge.to}`;

/**
 * The lines of a piece. Those that meet a Service go on to its other side.
 * @param {Piece} piece
 * @param {Edge[]} edges
 */
function linesOf(piece, edges) {
  if ("edge" in piece) return [piece.edge];
  const into = edges.filter((edge) => edge.to === piece.box.id);
  const outOf = edges.filter((edge) => edge.from === piece.box.id);
  const backends = edges.filter(
    (edge) => edge.from.startsWith("service/") && outOf.some(({ to }) => to === edge.from),
  );
  const clients = edges.filter(
    (edge) => edge.to.startsWith("service/") && into.some(({ from }) => from === edge.to),
  );
  return [...into, ...outOf, ...backends, ...clients];
}

/**
 * @param {MapView} view
 * @param {string} from A box, or with `to` a line.
 * @param {string} to
 * @returns {Piece | undefined}
 */
export function findPiece({ boxes, edges }, from, to) {
  const [first, second] = [from, to].map((id) => boxes.find((box) => box.id === id));
  if (to === "") return first && { box: first };
  const edge = edges.find((edge) => edge.from === from && edge.to === to);
  return edge && first && second && { edge, from: first, to: second };
}

/** @param {Piece} [piece] */
function hover(piece) {
  hovered = piece;
  light();
}

/** Dims all that has nothing to do with the box under the pointer, or else with the selection. */
function light() {
  const piece = hovered ?? selected;
  const lines = piece ? linesOf(piece, shown?.edges ?? []) : [];
  const lit = new Set(lines.flatMap((edge) => [edge.from, edge.to, edgeKey(edge)]));
  if (piece && "box" in piece) lit.add(piece.box.id);
  const chosen = selected && ("box" in selected ? selected.box.id : edgeKey(selected.edge));
  for (const element of byId("canvas").querySelectorAll("[data-key]")) {
    const key = element.getAttribute("data-key") ?? "";
    element.classList.toggle("dim", piece !== undefined && !lit.has(key));
    element.classList.toggle("lit", lit.has(key));
    element.classList.toggle("chosen", key === chosen);
  }
}

/**
 * If the map does not fit, keeps in sight what is selected, else what is in focus, else a drop.
 * @param {boolean} isNew
 */
function reframe(isNew) {
  if (!shown) return;
  const { width, height, frames } = shown.drawing;
  const wanted = selected ? ("box" in selected ? selected.box.id : selected.edge.to) : shownScope.focus;
  const index = shown.boxes.findIndex((box) => (wanted ? box.id === wanted : box.refused > 0));
  const [x, y] = frames[index] ?? [0, height / 2];
  frame({ width, height, anchor: [x, y] }, isNew);
}

/** @param {Piece} [piece] */
export function markSelection(piece) {
  selected = piece;
  light();
  reframe(false);
}

/**
 * @param {Tile} box
 * @param {string} namespace The one that the map shows.
 */
function caption(box, namespace) {
  if (box.kind === "namespace") return count(box.workloads, "workload");
  if (box.namespace && box.namespace !== namespace) return box.namespace;
  return box.serves.join(", ") || KINDS[box.kind].title;
}

/**
 * @param {MapView} view
 * @param {{namespace: string, focus: string, all: string}} scope
 * @param {(piece: Piece) => void} pick
 */
export function showMap(view, scope, pick) {
  shown = view;
  const { frames, paths } = view.drawing;
  const boxes = view.boxes.map((box, index) => {
    const [x = 0, y = 0, width = 0, height = 0] = frames[index] ?? [];
    return { box, x, y, width, height, namespace: scope.namespace };
  });
  // Tab follows the order of reading.
  boxes.sort((a, b) => a.x - b.x || a.y - b.y);
  const newBox = () => el("button");
  sync(
    byId("boxes"),
    boxes,
    ({ box }) => box.id,
    newBox,
    (element, { box, x, y, width, height, namespace }) => {
      element.className = `box ${box.kind}`;
      element.classList.toggle("foreign", namespace !== "" && box.namespace !== namespace);
      element.classList.toggle("dropping", box.refused > 0);
      element.dataset.key = box.id;
      element.title = `${KINDS[box.kind].title}: ${fullName(box)}`;
      Object.assign(element.style, {
        left: `${x}px`,
        top: `${y}px`,
        width: `${width}px`,
        height: `${height}px`,
      });
      const words = el(
        "span.words",
        el("b", box.name),
        box.kind !== "service" && el("small", caption(box, namespace)),
      );
      const hidden =
        box.hidden > 0 && el("span.count.more", `+${box.hidden}`, el("span.unseen", " not drawn"));
      fill(element, icon(box.kind), words, dropBadge(box.refused), hidden);
      element.onclick = () => pick({ box });
      element.onpointerenter = () => hover({ box });
      element.onpointerleave = () => hover();
    },
  );

  const boxOf = new Map(view.boxes.map((box) => [box.id, box]));
  const edges = view.edges.map((edge, index) => ({ edge, d: paths[index] ?? "" }));
  // Red lines lie on top.
  edges.sort((a, b) => Math.sign(a.edge.tally.drops) - Math.sign(b.edge.tally.drops));
  const newEdge = () =>
    svg(
      "g",
      { role: "button" },
      svg("title", {}),
      svg("path", { class: "reach" }),
      svg("path", { class: "line" }),
    );
  sync(
    byId("edges"),
    edges,
    ({ edge }) => edgeKey(edge),
    newEdge,
    (element, { edge, d }) => {
      const [from, to] = [boxOf.get(edge.from), boxOf.get(edge.to)];
      if (!from || !to) return;
      const { drops, latestDrop } = edge.tally;
      const dropping = drops > 0;
      const past = latestDrop ? `: last dropped at ${timeOfDay(latestDrop.time)}` : "";
      const label = `${from.name} to ${to.name}${dropping ? `: ${count(drops, "drop")}` : past}`;
      element.setAttribute("class", dropping ? "edge dropping" : "edge");
      element.setAttribute("aria-label", label);
      element.dataset.key = edgeKey(edge);
      element.tabIndex = latestDrop ? 0 : -1;
      for (const path of element.querySelectorAll("path")) path.setAttribute("d", d);
      element.querySelector("title")?.replaceChildren(label);
      onActivate(element, () => pick({ edge, from, to }));
    },
  );

  const isNew = JSON.stringify(scope) !== JSON.stringify(shownScope);
  shownScope = { ...scope };
  reframe(isNew);
  // A box that leaves the map does not say that the pointer has left it.
  if (!byId("boxes").querySelector(":hover")) hover();

  const [moreBoxes, moreLines] = view.folded;
  const part =
    moreBoxes > 0
      ? `${boxes.length} of ${boxes.length + moreBoxes} boxes`
      : moreLines > 0 && `${edges.length} of ${edges.length + moreLines} lines`;
  say("folded", part ? `Showing ${part}, drops first.` : "");
  say("unfold", scope.all ? "Show fewer" : part ? "Show all" : "");
  say("map-empty", boxes.length > 0 ? "" : "No traffic here yet. Workloads appear as they connect.");
}
