// The page's state, and the loops that ask the server for what that state should show.
//
// The server holds the flows. Each answer replaces the last, so the page's memory does not grow.

import { adoptSecret, ask } from "./api.js";
import { closeDetails, explainFlow, explainPiece, titleOf } from "./details.js";
import { byId, el, field, fill, say, sync } from "./dom.js";
import { markSelection, showMap } from "./map.js";
import { noticesOf, showNodes } from "./nodes.js";
import { sentence } from "./parts.js";
import { showSidebar } from "./sidebar.js";
import { showTable, unmarkRow } from "./table.js";

/** @import { Views } from "./api.js" */
/** @import { Piece } from "./map.js" */

const PERIOD_MS = 1000;
const CROWDED = "There is more traffic than the map can remember, so quiet connections leave it early.";

/** Where the user is. It stands in the address, so that Back and Reload work. */
const scope = { tab: "", namespace: "", focus: "", all: "" };
/** @type {Piece | undefined} */
let selection;
let paused = false;
/** @type {Map<string, string[]>} By the view that says them. */
const notices = new Map();
/** @type {Map<string, string>} By the view that failed. */
const failures = new Map();

function showState() {
  const state = failures.size > 0 ? "Disconnected" : paused ? "Paused" : "Live";
  say("pulse", state);
  byId("pulse").className = `verdict ${failures.size > 0 ? "dropped" : paused ? "warn" : "good"}`;
  const texts = new Set([...failures.values(), ...[...notices.values()].flat()]);
  const create = () => el("div");
  sync(byId("notices"), [...texts], String, create, (element, text) => fill(element, sentence(text)));
}

/**
 * Keeps a view fresh, with one request at a time. Returns the function to call when its query has changed.
 * @template {keyof Views} Name
 * @param {Name} name
 * @param {() => Record<string, string>} query
 * @param {(view: Views[Name], query: Record<string, string>) => string[]} show Returns its notices.
 */
function poll(name, query, show) {
  let [busy, changed] = [false, false];
  const refresh = async () => {
    changed = busy;
    if (busy) return;
    busy = true;
    const asked = query();
    try {
      const view = await ask(name, asked);
      if (!changed) notices.set(name, show(view, asked));
      failures.delete(name);
    } catch (error) {
      failures.set(name, error instanceof Error ? error.message : String(error));
    }
    busy = false;
    showState();
    if (changed) refresh();
  };
  setInterval(() => busy || paused || document.hidden || refresh(), PERIOD_MS);
  return refresh;
}

/** @param {Partial<typeof scope>} where */
function go(where) {
  location.hash = String(new URLSearchParams(Object.entries(where).filter(([, value]) => value)));
}

/** @param {Piece} [piece] */
function select(piece) {
  selection = piece;
  markSelection(piece);
  unmarkRow();
  say("unselect", piece ? titleOf(piece) : "");
  if (piece) explainPiece(piece, (box) => go({ namespace: box.namespace || scope.namespace, focus: box.id }));
  else closeDetails();
  refreshTable();
}

/** @param {Piece} piece */
function pick(piece) {
  if ("box" in piece && piece.box.kind === "namespace") go({ namespace: piece.box.namespace });
  else select(piece);
}

const refreshMap = poll(
  "map",
  () => ({
    namespace: scope.namespace,
    focus: scope.focus,
    all: String(scope.all !== ""),
    chatter: String(field("chatter").checked),
    find: field("find").value,
  }),
  (view) => {
    showSidebar(view, scope, go);
    showMap(view, scope, pick);
    return view.crowded ? [CROWDED] : [];
  },
);

const refreshTable = poll(
  "table",
  () => ({
    namespace: scope.namespace,
    from: selection ? ("box" in selection ? selection.box.id : selection.edge.from) : scope.focus,
    to: selection && "edge" in selection ? selection.edge.to : "",
    text: field("text").value,
    verdict: field("verdict").value,
    protocol: field("protocol").value,
  }),
  (view, query) => {
    showTable(view, query, explainFlow);
    return [];
  },
);

const refreshNodes = poll(
  "nodes",
  () => ({ find: field("find-node").value }),
  (view) => {
    showNodes(view);
    return noticesOf(view);
  },
);

function arrive() {
  adoptSecret();
  const hash = new URLSearchParams(location.hash.slice(1));
  Object.assign(scope, Object.fromEntries(Object.keys(scope).map((key) => [key, hash.get(key) ?? ""])));
  for (const tab of ["traffic", "nodes"]) {
    const current = (scope.tab === "nodes") === (tab === "nodes");
    byId(tab).hidden = !current;
    byId(`show-${tab}`).ariaCurrent = String(current);
  }
  say("map-title", scope.namespace || "All namespaces");
  say("unfocus", scope.focus.slice(scope.focus.lastIndexOf("/") + 1));
  select();
  refreshMap();
  refreshNodes();
}

function switchTheme() {
  const { style } = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  style.colorScheme = (style.colorScheme || system) === "dark" ? "light" : "dark";
  localStorage.setItem("theme", style.colorScheme === system ? "" : style.colorScheme);
}

for (const id of ["text", "verdict", "protocol"]) byId(id).oninput = refreshTable;
for (const id of ["find", "chatter"]) byId(id).oninput = refreshMap;
byId("find-node").oninput = refreshNodes;
byId("show-traffic").onclick = () => go({ ...scope, tab: "" });
byId("show-nodes").onclick = () => go({ ...scope, tab: "nodes" });
byId("unfocus").onclick = () => go({ ...scope, focus: "" });
byId("unfold").onclick = () => go({ ...scope, all: scope.all ? "" : "yes" });
byId("unselect").onclick = () => select();
byId("close").onclick = () => select();
byId("theme").onclick = switchTheme;
byId("pause").onclick = () => {
  paused = !paused;
  say("pause", paused ? "Resume" : "Pause");
  showState();
};
addEventListener("keydown", (event) => {
  if (event.key === "Escape") select();
  if (event.key === "/" && !(event.target instanceof HTMLInputElement)) {
    event.preventDefault();
    byId(scope.tab === "nodes" ? "find-node" : "text").focus();
  }
});
addEventListener("hashchange", arrive);

document.documentElement.style.colorScheme = localStorage.getItem("theme") ?? "";
arrive();
