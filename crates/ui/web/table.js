// The newest flows that match the filters.

import { byId, el, fill, onActivate, say, sync, walkByArrows } from "./dom.js";
import { clock, count, verdictTag } from "./parts.js";

/** @import { End, Row, TableView } from "./api.js" */

const rows = byId("rows");
let shownQuery = "";

walkByArrows(rows);

/**
 * @param {End} end
 * @param {string} [shown] The namespace that goes without saying.
 */
const endCell = (end, shown) =>
  el(
    "td",
    !["", shown].includes(end.namespace) && el("span.faint", `${end.namespace}/`),
    end.name || end.address,
  );

/**
 * @param {TableView} view
 * @param {Record<string, string>} query
 * @param {(row: Row) => void} pick
 */
export function showTable(view, query, pick) {
  const isNewQuery = JSON.stringify(query) !== shownQuery;
  shownQuery = JSON.stringify(query);
  // Rows that move cannot be picked.
  if (!isNewQuery && rows.querySelector(":hover, :focus-visible")) {
    say("flow-count", "Held while you are in the table");
    return;
  }
  const create = () => Object.assign(el("tr"), { tabIndex: -1 });
  sync(
    rows,
    view.rows,
    (row) => `${row.id} ${query.namespace}`,
    create,
    (element, row) => {
      element.className = row.verdict;
      fill(
        element,
        el("td.faint", clock(row.time)),
        el("td.faint", row.node),
        endCell(row.source, query.namespace),
        endCell(row.destination, query.namespace),
        el("td", row.protocol, row.port > 0 && el("span.faint", ` ${row.port}`)),
        el("td", verdictTag(row.verdict)),
        el("td", row.explanation?.cause ?? row.summary),
      );
      element.dataset.uuid = row.uuid;
      onActivate(element, () => pick(row));
    },
  );
  if (isNewQuery) byId("table").scrollTop = 0;
  byId("table-empty").hidden = view.rows.length > 0;
  const part = view.rows.length < view.matching ? `Newest ${view.rows.length} of ` : "";
  say("flow-count", part + count(view.matching, "flow"));
}

/** @param {string} uuid */
export function markRow(uuid) {
  for (const row of rows.children) row.classList.toggle("chosen", row.getAttribute("data-uuid") === uuid);
}
