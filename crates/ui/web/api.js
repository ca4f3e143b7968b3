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
 * @typedef {{kind: string, namespace: string, name: string}} Policy
 * @typedef {{yaml: string} | {whyNot: string}} Offer
 *
 * @typedef {object} Row
 * @property {number} id
 * @property {string} uuid
 * @property {number} time In Unix milliseconds.
 * @property {string} node
 * @property {"forwarded" | "dropped" | "audit"} verdict
 * @property {string} protocol
 * @property {number} port The server's.
 * @property {End} source
 * @property {End} destination
 * @property {Place | null} service
 * @property {string | null} frontend
 * @property {string} summary
 * @property {{cause: string, fix: string, policies: Policy[], rule: Offer | null} | null} explanation
 *
 * @typedef {{connections: number, drops: number, mended: number, ports: string[], latestDrop: Row | null}} Tally
 * @typedef {Place & {refused: number, workloads: number, hidden: number, tally: Tally, serves: string[]}} Tile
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
 * @typedef {{rows: Row[], matching: number, chosen: Row | null}} TableView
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
 * @property {number | null} surveyedAt When the API server last answered.
 * @property {boolean} isApiDown
 * @property {number} connected How many nodes' flows come.
 * @property {Record<string, string>} unreachable Why no flows come, by node.
 * @property {Record<string, number>} lost By node.
 *
 * @typedef {object} Address
 * @property {string} address
 * @property {[name: string, ports: string[]][]} services
 * @property {string[]} l2
 * @property {string[]} bgp
 * @property {"unannounced" | "pending" | "announced" | "unlisted" | "foreign"} state
 * @property {string | null} refusal
 *
 * @typedef {object} VipReport
 * @property {boolean} heldHere
 * @property {string | null} holder
 * @property {string | null} health
 * @property {unknown[]} [bgp]
 * @property {string[]} [balancedOver]
 *
 * @typedef {{address: string, nodes: Record<string, VipReport>}} Vip
 *
 * @typedef {object} Session
 * @property {string} node
 * @property {string} peer
 * @property {number} asn
 * @property {boolean} established
 * @property {boolean | null} bfd
 * @property {number} routeCount
 * @property {Problem[]} problems
 *
 * @typedef {object} AddressesView
 * @property {Address[]} addresses
 * @property {number} addressCount
 * @property {Vip[]} vips
 * @property {Session[]} sessions
 * @property {number} sessionCount
 * @property {Problem[]} problems
 *
 * @typedef {{map: MapView, table: TableView, nodes: NodesView, addresses: AddressesView}} Views
 */

const SECRET = "secret";
/** A request through a tunnel that has died would wait for ever. */
const TIMEOUT_MS = 60_000;

/** @type {string | null} From the address. Any site can link here, so it is stored only once the server takes it. */
let offered = null;

/** Call before the address is rewritten without it. There it would be bookmarked and shared. */
export function takeSecret() {
  offered = new URLSearchParams(location.hash.slice(1)).get(SECRET) ?? offered;
}

/**
 * @template {keyof Views} Name
 * @param {Name} view
 * @param {Record<string, string>} query
 * @returns {Promise<Views[Name]>}
 */
export async function ask(view, query) {
  const tried = offered;
  // The tabs of this origin share it. A cookie would also go to every other port of this host.
  const secret = tried ?? localStorage.getItem(SECRET) ?? "";
  const options = {
    headers: { Authorization: `Bearer ${encodeURIComponent(secret)}` },
    signal: AbortSignal.timeout(TIMEOUT_MS),
  };
  const answer = await fetch(`api/${view}?${new URLSearchParams(query)}`, options).catch(() => {
    throw new Error("`bootlace ui` does not answer. See its terminal, or start it again.");
  });
  if (tried !== null) {
    if (offered === tried) offered = null;
    if (answer.status === 401) return ask(view, query);
    localStorage.setItem(SECRET, tried);
  }
  if (!answer.ok) throw new Error(await answer.text());
  return answer.json();
}
