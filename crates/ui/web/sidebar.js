// The lists of namespaces and workloads, which reach what a large map leaves out.

import { byId, el, fill, say, sync, walkByArrows } from "./dom.js";
import { dropBadge, fullName, icon } from "./parts.js";

/** @import { Entry, MapView } from "./api.js" */

/** @type {Entry} */
const EVERYTHING = { id: "", kind: "namespace", namespace: "", name: "All namespaces", drops: 0 };

walkByArrows(byId("namespaces"));
walkByArrows(byId("workloads"));

/**
 * @param {string} id
 * @param {(Entry & {label: string, current: boolean})[]} entries
 * @param {(entry: Entry) => void} choose
 */
function showList(id, entries, choose) {
  const create = () => Object.assign(el("button"), { tabIndex: -1 });
  sync(
    byId(id),
    entries,
    (entry) => entry.id,
    create,
    (button, entry) => {
      fill(button, icon(entry.kind), el("span.name", entry.label), dropBadge(entry.drops));
      button.title = entry.label;
      button.ariaCurrent = String(entry.current);
      button.onclick = () => choose(entry);
    },
  );
}

/**
 * @param {MapView} view
 * @param {{namespace: string, focus: string}} scope
 * @param {(scope: {namespace: string, focus?: string}) => void} go
 */
export function showSidebar(view, scope, go) {
  const namespaces = [EVERYTHING, ...view.namespaces].map((entry) => ({
    ...entry,
    label: entry.name,
    current: entry.namespace === scope.namespace,
  }));
  showList("namespaces", namespaces, ({ namespace }) => go({ namespace }));

  const workloads = view.workloads.map((entry) => ({
    ...entry,
    label: scope.namespace ? entry.name : fullName(entry),
    current: entry.id === scope.focus,
  }));
  showList("workloads", workloads, ({ namespace, id }) => go({ namespace, focus: id }));
  const part = workloads.length < view.workloadCount ? `${workloads.length} of ` : "";
  say("workloads-title", `Workloads · ${part}${view.workloadCount}`);
}
