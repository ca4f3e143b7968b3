// Ties the page's state to its controls, and to the questions that it asks the server.
//
// The server holds the flows. Each answer replaces the last, so the page's memory does not grow.

import { showAddresses } from "./addresses.js";
import { takeSecret } from "./api.js";
import { closeDetails, explainFlow, explainGone, explainPiece } from "./details.js";
import { byId, field, say } from "./dom.js";
import { findPiece, markSelection, showMap } from "./map.js";
import { noticesOf, showNodes } from "./nodes.js";
import { makeCopy, nameIn } from "./parts.js";
import { noteSources, poll, togglePause } from "./poll.js";
import { showSidebar } from "./sidebar.js";
import { link, pushState, readAddress, replaceState, state } from "./state.js";
import { markRow, showTable } from "./table.js";

/** @import { MapView, Row } from "./api.js" */
/** @import { Piece } from "./map.js" */
/** @import { State } from "./state.js" */

const CROWDED = "There is more traffic than the map can remember, so quiet connections leave it early.";
const TABS = ["traffic", "nodes", "addresses"];
/** Each is the ID of a control, and the key of its value in the state. */
const FIELDS = /** @type {const} */ (["find", "text", "verdict", "protocol", "node", "address"]);
const NO_SELECTION = { from: "", to: "", flow: "" };

/** @type {MapView | undefined} */
let map;
/** @type {{uuid: string, row: Row | null} | undefined} The selected flow, once it is known whether it is kept. */
let chosen;

const tab = () => (TABS.includes(state.tab) ? state.tab : "traffic");

/** @param {Partial<State>} where */
function go(where) {
  pushState(where);
  render();
}

/** @param {Partial<State>} change */
function adjust(change) {
  replaceState(change);
  render();
}

/** @param {{namespace: string, focus?: string}} scope */
const openScope = (scope) => go({ ...NO_SELECTION, focus: "", all: "", ...scope });

/** @param {Piece} piece */
function pickPiece(piece) {
  if ("edge" in piece) adjust({ ...NO_SELECTION, from: piece.edge.from, to: piece.edge.to });
  else if (piece.box.kind === "namespace") openScope({ namespace: piece.box.namespace });
  else adjust({ ...NO_SELECTION, from: piece.box.id });
}

/** @param {Row} row */
function pickRow(row) {
  chosen = { uuid: row.uuid, row };
  adjust({ flow: row.uuid });
}

function showSelection() {
  const piece = map && findPiece(map, state.from, state.to);
  const title = [state.from, state.to].filter(Boolean).map(nameIn).join(" → ");
  markSelection(piece);
  markRow(state.flow);
  say("unselect", title);
  if (state.flow) {
    if (chosen?.uuid !== state.flow) return;
    if (chosen.row) explainFlow(chosen.row);
    else explainGone("A flow", "It is no longer among the flows that are kept.");
  } else if (piece) {
    explainPiece(piece, (box) => openScope({ namespace: box.namespace || state.namespace, focus: box.id }));
  } else if (map && state.from) {
    explainGone(title, "It is not on this map now: it has had no flow for ten minutes, or it is left out.");
  } else {
    closeDetails();
  }
}

const refreshers = [
  poll(
    "map",
    () =>
      tab() === "traffic" && {
        namespace: state.namespace,
        focus: state.focus,
        all: String(state.all !== ""),
        chatter: String(state.chatter !== ""),
        find: state.find,
      },
    (view) => {
      map = view;
      const scope = { namespace: state.namespace, focus: state.focus, all: state.all };
      showSidebar(view, scope, openScope);
      showMap(view, scope, pickPiece);
      showSelection();
      return view.crowded ? [CROWDED] : [];
    },
  ),
  poll(
    "table",
    () => {
      const { namespace, from, to, focus, text, verdict, protocol, flow } = state;
      return tab() === "traffic" && { namespace, from: from || focus, to, text, verdict, protocol, flow };
    },
    (view, { flow = "", ...filter }) => {
      // A flow never changes, so it stays on show after the server has forgotten it.
      if (chosen?.uuid !== flow || !chosen.row) chosen = { uuid: flow, row: view.chosen };
      showTable(view, filter, pickRow);
      showSelection();
      return [];
    },
  ),
  poll(
    "nodes",
    () => ({ find: state.node }),
    (view) => {
      noteSources(view);
      showNodes(view);
      for (const id of ["nodes", "addresses"]) byId(id).classList.toggle("stale", view.isApiDown);
      return noticesOf(view);
    },
  ),
  poll(
    "addresses",
    () => tab() === "addresses" && { find: state.address },
    (view) => {
      showAddresses(view);
      return [];
    },
  ),
];

function render() {
  for (const name of TABS) {
    byId(name).hidden = name !== tab();
    byId(`show-${name}`).ariaCurrent = String(name === tab());
  }
  say("map-title", state.namespace || "All namespaces");
  say("unfocus", nameIn(state.focus));
  showSelection();
  for (const refresh of refreshers) refresh();
}

function arrive() {
  takeSecret();
  readAddress();
  for (const id of FIELDS) field(id).value = state[id];
  field("chatter").checked = state.chatter !== "";
  // Read back, since a list refuses a value that it does not offer.
  adjust(Object.fromEntries(FIELDS.map((id) => [id, field(id).value])));
}

function switchTheme() {
  const { style } = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  style.colorScheme = (style.colorScheme || system) === "dark" ? "light" : "dark";
  localStorage.setItem("theme", style.colorScheme === system ? "" : style.colorScheme);
}

for (const id of FIELDS) byId(id).oninput = () => adjust({ [id]: field(id).value });
for (const name of TABS) byId(`show-${name}`).onclick = () => go({ tab: name === "traffic" ? "" : name });
byId("chatter").oninput = () => adjust({ chatter: field("chatter").checked ? "yes" : "" });
byId("unfocus").onclick = () => go({ ...NO_SELECTION, focus: "" });
byId("unfold").onclick = () => go({ all: state.all ? "" : "yes" });
byId("unselect").onclick = () => adjust(NO_SELECTION);
byId("close").onclick = () => adjust(NO_SELECTION);
byId("theme").onclick = switchTheme;
byId("pause").onclick = togglePause;
makeCopy(byId("copy-link"), link);
addEventListener("keydown", (event) => {
  if (event.key === "Escape") adjust(NO_SELECTION);
  if (event.key === "/" && !(event.target instanceof HTMLInputElement)) {
    event.preventDefault();
    byId({ nodes: "node", addresses: "address" }[tab()] ?? "text").focus();
  }
});
addEventListener("hashchange", arrive);

document.documentElement.style.colorScheme = localStorage.getItem("theme") ?? "";
arrive();
