// The control plane's VIP, the LoadBalancer addresses with the nodes that announce them, and the BGP sessions.

import { byId, el, fill, say, sync } from "./dom.js";
import { count, sentence, showProblems, someOf } from "./parts.js";

/** @import { Address, AddressesView, Session, Vip } from "./api.js" */
/** @import { Child } from "./dom.js" */

/** @type {Record<Address["state"], [words: string, tone: string, advice: string]>} */
const STATES = {
  announced: ["Announced", "good", ""],
  unannounced: [
    "Not announced",
    "dropped",
    "no node reports it. See the BGP sessions and the pool's nodeSelector; with `externalTrafficPolicy: Local` it needs a ready backend",
  ],
  pending: ["No address", "warn", "no controller has assigned one. See `loadBalancer.pools`"],
  unlisted: ["Not listed", "idle", "the nodes' reports are missing, or stop at 100 addresses"],
  foreign: ["Served elsewhere", "idle", ""],
};

/**
 * @param {string} words
 * @param {string} tone
 * @param {string[]} notes
 */
const stateCell = (words, tone, ...notes) =>
  el("td", el(`span.verdict.${tone}`, words), ...notes.filter(Boolean).map(sentence));

/**
 * @param {string} name
 * @param {string} aside
 */
const named = (name, aside) => el("div", name, el("span.faint", ` ${aside}`));

/** @param {Address} row */
function addressCells({ address, services, l2, bgp, state, refusal }) {
  const [words, tone, advice] = STATES[state];
  return [
    el("td", el("b", address)),
    el("td", ...services.map(([name, ports]) => named(name, ports.join(", ")))),
    el(
      "td",
      l2.length > 0 && named(someOf(l2), address.includes(":") ? "by NDP" : "by ARP"),
      bgp.length > 0 && named(someOf(bgp), "by BGP"),
    ),
    stateCell(words, tone, refusal ?? advice),
  ];
}

/** @param {Vip} vip */
function vipCells({ address, nodes }) {
  const all = Object.entries(nodes);
  const [holders, others] = [all.filter(([, it]) => it.heldHere), all.filter(([, it]) => !it.heldHere)];
  const isAnycast = all.some(([, it]) => it.bgp !== undefined);
  // A holder without an agent, such as keepalived, is known only by its address.
  const stranger = holders.length === 0 && (all.find(([, it]) => it.holder)?.[1].holder ?? false);
  const servers = holders[0]?.[1].balancedOver?.length ?? 0;
  const list = (/** @type {typeof all} */ some) => some.map(([node, it]) => named(node, it.health ?? ""));
  const state = () => {
    if (holders.length === 0 && !stranger) return stateCell("Not held", "dropped");
    if (holders.length > 1 && !isAnycast) return stateCell("Held twice", "dropped");
    const balance = servers > 0 ? `balanced over ${count(servers, "API server")}` : "";
    return stateCell(isAnycast ? "Announced by BGP" : "Held", "good", balance);
  };
  return [
    el("td", el("b", address)),
    el("td", stranger, ...list(holders)),
    el("td", ...list(others)),
    state(),
  ];
}

/** @param {Session} session */
function sessionCells({ node, peer, asn, established, bfd, routeCount, problems }) {
  const notes = problems.map(({ message, fix }) => `${message}. Fix: ${fix}`);
  const tone = established ? (problems.length > 0 ? "warn" : "good") : "dropped";
  return [
    el("td", el("b", node)),
    el("td", named(peer, `AS ${asn}`)),
    el("td", named(count(routeCount, "route"), bfd === null ? "" : `BFD ${bfd ? "up" : "down"}`)),
    stateCell(established ? "Established" : "Down", tone, ...notes),
  ];
}

/**
 * @template Item
 * @param {string} id Of the table's body.
 * @param {Item[]} items
 * @param {number} total
 * @param {(item: Item) => string} keyOf
 * @param {(item: Item) => Child[]} cells
 */
function showRows(id, items, total, keyOf, cells) {
  const create = () => el("tr");
  sync(byId(id), items, keyOf, create, (row, item) => fill(row, ...cells(item)));
  say(`${id}-count`, items.length < total ? `${items.length} of ${total}` : String(total));
}

/** @param {AddressesView} view */
export function showAddresses({ problems, vips, addresses, addressCount, sessions, sessionCount }) {
  showProblems("address-problems", problems);
  showRows("vips", vips, vips.length, ({ address }) => address, vipCells);
  showRows("balancers", addresses, addressCount, (it) => it.address || String(it.services), addressCells);
  showRows("sessions", sessions, sessionCount, ({ node, peer }) => `${node} ${peer}`, sessionCells);
}
