// What the server answers, and how it is asked. Each type mirrors the Rust type of the same name.

/**
 * @typedef {object} Place
 * @property {string} id
 * @property {"workload" | "service" | "namespace" | "nodes" | "unknown" | "clients" | "world" | "name"} kind
 * @property {string} namespace
 * @property {string} name
 *
 * @typedef {object} End
 * @property {string} name
 * @property {string} namespace
 * @property {string} address
 * @property {number} port
 * @property {string} workload
 * @property {string} node
 * @property {string[]} labels
 *
 * @typedef {object} Row
 * @property {number} id
 * @property {number} time In Unix milliseconds.
 * @property {string} node
 * @property {"forwarded" | "dropped" | "audit"} verdict
 * @property {string} protocol
 * @property {number} port The server's.
 * @property {End} source
 * @property {End} destination
 * @property {Place | null} service
 * @property {string} summary
 * @property {{cause: string, fix: string, policies: string[]} | null} explanation
 *
 * @typedef {{connections: number, drops: number, ports: string[], latestDrop: Row | null}} Tally
 * @typedef {Place & {refused: number, workloads: number, hidden: number, tally: Tally}} Tile
 * @typedef {{from: string, to: string, tally: Tally}} Edge
 * @typedef {[x: number, y: number, width: number, height: number]} Frame
 * @typedef {{width: number, height: number, frames: Frame[], paths: string[]}} Drawing
 * @typedef {Place & {drops: number}} Entry
 *
 * @typedef {object} MapView
 * @property {Tile[]} boxes
 * @property {Edge[]} edges
 * @property {[boxes: number, lines: number]} folded What is left out.
 * @property {Drawing} drawing
 * @property {Entry[]} namespaces
 * @property {Entry[]} workloads
 * @property {number} workloadCount
 * @property {boolean} crowded
 *
 * @typedef {{rows: Row[], matching: number}} TableView
 *
 * @typedef {{reason: string, message: string, fix: string}} Problem
 * @typedef {{node: string, underlay: string, path: string, why: string, reach: string}} Peer
 *
 * @typedef {object} Report
 * @property {string} version
 * @property {{stage: string, done: boolean}[]} stages
 * @property {{address: string, foundBy: string} | null} api
 * @property {string[]} podBlocks
 * @property {number} peerCount
 * @property {Peer[]} peers
 * @property {Problem[]} warnings
 *
 * @typedef {{name: string, leftOut: boolean, problems: Problem[], report: Report | null}} NodeHealth
 *
 * @typedef {object} NodesView
 * @property {NodeHealth[]} nodes
 * @property {number} total
 * @property {number} unhealthy
 * @property {Problem[]} problems
 * @property {Record<string, string>} stageTitles
 * @property {Record<string, string>} unreachable Why no flows come, by node.
 * @property {Record<string, number>} lost By node.
 *
 * @typedef {{map: MapView, table: TableView, nodes: NodesView}} Views
 */

const SECRET = "secret";

/** Moves the secret out of the address bar, where it would be bookmarked and shared. */
export function adoptSecret() {
  const hash = new URLSearchParams(location.hash.slice(1));
  const secret = hash.get(SECRET);
  if (secret === null) return;
  // Not a cookie, which the browser would also send to every other port of this host.
  sessionStorage.setItem(SECRET, secret);
  hash.delete(SECRET);
  history.replaceState(null, "", `#${hash}`);
}

/**
 * @template {keyof Views} Name
 * @param {Name} view
 * @param {Record<string, string>} query
 * @returns {Promise<Views[Name]>}
 */
export async function ask(view, query) {
  const headers = { Authorization: `Bearer ${sessionStorage.getItem(SECRET) ?? ""}` };
  const answer = await fetch(`api/${view}?${new URLSearchParams(query)}`, { headers }).catch(() => {
    throw new Error("bootlace ui does not answer. See its terminal, or start it again.");
  });
  if (!answer.ok) throw new Error(await answer.text());
  return answer.json();
}
