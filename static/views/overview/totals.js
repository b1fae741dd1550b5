// The counts since the start, and for an admin each tenant's share.

import { h } from "../../core/dom.js";
import { bytes, compact, duration, number, percent } from "../../core/format.js";
import { nameOf } from "../../parts/miss.js";
import { text } from "../../parts/text.js";
import { facts, panel, table } from "../../parts/widgets.js";
import { tierTable } from "./tiers.js";

export function worstReason({ misses }) {
  const [worst] = Object.entries(misses).sort(([, a], [, b]) => b.tokens_lost - a.tokens_lost);
  return worst?.[1].tokens_lost ? nameOf({ reason: worst[0] }) : "None";
}

const TENANTS = {
  Tenant: ({ tenant }) => (tenant == null ? h("span.note", "Unnamed") : text(tenant)),
  Requests: (share) => number(share.requests),
  "Hit rate": (share) => percent(share.hit_tokens / (share.queried_tokens || 1)),
  "Biggest loss": worstReason,
  Blocks: (share) => number(share.blocks),
  Pinned: (share) => number(share.pinned_blocks),
  Salts: (share) => number(share.salts),
};

export const totals = () =>
  panel({
    load: (get) => get(""),
    view(stats) {
      const { bytes: pool, tenants } = stats;
      const figures = facts({
        "Hit rate": percent(stats.hit_rate),
        Requests: number(stats.requests),
        "Tokens from the cache": `${compact(stats.hit_tokens)} of ${compact(stats.queried_tokens)}`,
        "Time saved, at least": duration(stats.time_saved_seconds),
        "Your cached tokens": pool ? null : number(stats.own.tokens),
        "Pool filled": pool && `${percent(1 - pool.free / pool.total)} of ${bytes(pool.total)}`,
        "Blocks evicted": pool && number(stats.evictions),
      });
      const shared = tenants?.some((share) => share.tenant != null || share.salts);
      return h("div.stack.totals", figures, tierTable(stats), shared && table(TENANTS, tenants));
    },
  });
