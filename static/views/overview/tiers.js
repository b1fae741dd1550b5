// Where hits came from; and for an admin, how each lower tier is doing.

import { h } from "../../core/dom.js";
import { bytes, compact, number, percent, sum } from "../../core/format.js";
import { text } from "../../parts/text.js";
import { table } from "../../parts/widgets.js";

const STATES = { ok: "Up", read_only: "Read only", down: "Down" };

function holding({ bytes: pool, status }) {
  const used = pool ? pool.total - pool.free : status.used_bytes;
  const total = pool ? pool.total : status.total_bytes;
  if (used == null) return "–";
  return total == null ? bytes(used) : `${bytes(used)} of ${bytes(total)}`;
}

const HITS = {
  Tier: (tier) => tier.name,
  "Tokens served": (tier) => compact(tier.hit_tokens),
  "Hit rate": (tier) => percent(tier.hit_rate),
};
const HEALTH = {
  Holds: holding,
  State: ({ status }) => {
    const state = status?.state ?? "ok";
    return h("span.tag", { class: state === "ok" ? "good" : "bad" }, STATES[state]);
  },
  Faults: ({ status }) => (status ? number(sum(Object.values(status.faults), Number)) : "–"),
};

/** Nothing, if there is only the pool. */
export function tierTable({ admin, tiers }) {
  if (tiers.length < 2) return null;
  const lastFault = ({ name, status }) =>
    status?.last_fault && h("p.note", `Last fault of ${name}: `, text(status.last_fault));
  return [table(admin ? { ...HITS, ...HEALTH } : HITS, tiers), tiers.map(lastFault)];
}
