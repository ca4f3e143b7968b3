// A card for each node: its start-up stages, its way to the API server and to its peers.

import { byId, el, fill, say, sync } from "./dom.js";
import { count, facts, showProblems, someOf, timeOfDay, trouble } from "./parts.js";

/** @import { NodesView, Peer, Report } from "./api.js" */

/** @type {Record<string, string>} */
const TONES = { reached: "good", probing: "warn" };

/**
 * @param {Report} report
 * @param {NodesView["stageTitles"]} titles
 */
function stages(report, titles) {
  const waiting = report.stages.find(({ done }) => !done);
  const item = (/** @type {Report["stages"][number]} */ stage) => {
    const state = stage.done ? "done" : stage === waiting ? "waiting" : "later";
    return el(`li.${state}`, titles[stage.stage] ?? stage.stage, el("span.unseen", `: ${state}`));
  };
  return el("ol.stages", ...report.stages.map(item));
}

/** @param {Peer} peer */
const peerItem = (peer) =>
  el(
    "li",
    el("b", peer.node),
    el("span.faint", peer.underlay),
    el("code", peer.path),
    el(`span.verdict.${TONES[peer.reach] ?? "dropped"}`, peer.reach),
    peer.why !== "" && el("small.faint", peer.why),
  );

/**
 * @param {Report} report
 * @param {NodesView["stageTitles"]} titles
 */
function describe(report, titles) {
  const probed = report.peers.length < report.peerCount ? `${report.peers.length} probed of ` : "";
  return [
    el("h3", "Start-up"),
    stages(report, titles),
    facts([
      ["API server", report.api && `${report.api.address}, found by ${report.api.foundBy}`],
      ["Pod CIDRs", report.podBlocks.join(", ")],
      ["Version", report.version],
    ]),
    el("h3", `Peers · ${probed}${report.peerCount}`),
    el("ul.peers", ...report.peers.map(peerItem)),
  ];
}

/** @param {NodesView} view */
export function showNodes(view) {
  const unhealthy = view.unhealthy > 0 && `${view.unhealthy} unhealthy`;
  const alarm = unhealthy || (view.problems.length > 0 && count(view.problems.length, "problem"));
  say("node-count", alarm || String(view.total || ""));
  byId("node-count").classList.toggle("bad", alarm !== false);
  showProblems("cluster-problems", view.problems);
  const part = view.nodes.length < view.total ? `${view.nodes.length} of ` : "";
  const order = view.isApiDown ? "as last known" : "unhealthy ones first";
  say("nodes-shown", view.total > 0 ? `${part}${count(view.total, "node")}, ${order}` : "");

  // Maps, as a node may be called `constructor`.
  const [unreachable, lost] = [new Map(Object.entries(view.unreachable)), new Map(Object.entries(view.lost))];
  const cards = view.nodes.map((node) => ({
    ...node,
    isOld: view.isApiDown,
    // Without the API server no node can be heard, which says nothing about the node.
    silence: view.isApiDown ? undefined : unreachable.get(node.name),
    lost: lost.get(node.name),
  }));
  const create = () => el("article");
  sync(
    byId("cards"),
    cards,
    ({ name }) => name,
    create,
    (card, { name, leftOut, problems, report, isOld, silence, lost }) => {
      if (leftOut) {
        fill(card, el("div.bar", el("h2", name), el("span.faint", "Left out")));
        return;
      }
      // A report outlives its node until the kubelet is missed.
      const healthy = isOld ? el("span.verdict.idle", "Was healthy") : el("span.verdict.good", "Healthy");
      const calm = silence === undefined ? healthy : el("span.verdict.warn", "Not answering");
      const health = problems.length > 0 ? el("span.verdict.dropped", "Unhealthy") : calm;
      fill(
        card,
        el("div.bar", el("h2", name), health),
        ...problems.map(({ message, fix }) => trouble("bad", message, fix)),
        ...(report?.warnings ?? []).map(({ message, fix }) => trouble("warn", message, fix)),
        silence !== undefined && trouble("warn", `its flows are missing: ${silence}`, ""),
        lost !== undefined && trouble("warn", `${count(lost, "event")} could not be recorded`, ""),
        ...(report ? describe(report, view.stageTitles) : []),
      );
    },
  );
}

/**
 * What every view must say, as it may be missing flows.
 * @param {NodesView} view
 */
export function noticesOf({ unreachable, lost, isApiDown, surveyedAt }) {
  const [silent, losers] = [Object.keys(unreachable), Object.keys(lost)];
  const losses = Object.values(lost).reduce((sum, number) => sum + number, 0);
  const age =
    surveyedAt === null ? "" : ` Nodes and addresses are shown as they were at ${timeOfDay(surveyedAt)}.`;
  const first = `${silent.length > 1 ? `. On ${silent[0]}` : ""}: ${Object.values(unreachable)[0]}`;
  const why = isApiDown ? ": they pass through the API server" : first;
  return [
    isApiDown &&
      `The API server is down or out of reach.${age} On a node, \`sudo bootlace status --local\` still works.`,
    silent.length > 0 && `No flows come from ${someOf(silent)}${why}`,
    losses > 0 && `${count(losses, "event")} lost on ${someOf(losers)}, so some flows are missing here.`,
  ].filter((notice) => notice !== false);
}
