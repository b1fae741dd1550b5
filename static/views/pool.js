// The pool: a map of it, a list of the caller's blocks, and clearing or auditing it.

import { cachePath, call } from "../core/api.js";
import { h } from "../core/dom.js";
import { refresh } from "../core/poll.js";
import { blockRows, deletion } from "../parts/details.js";
import { confirmed } from "../parts/drawer.js";
import { STATES, card, empty, nothingCached, outcome, panel, select } from "../parts/widgets.js";
import { groups } from "./pool/groups.js";
import { poolMap } from "./pool/map.js";

const LISTED = 25;
const SORTS = [
  ["hits desc", "Most hit"],
  ["last_used desc", "Last used"],
  ["last_used asc", "Longest unused"],
  ["created desc", "Newest"],
  ["depth desc", "Deepest"],
];
const HELD = Object.entries({ "": "Any state", ...STATES }).filter(([state]) => state !== "free");

export function pool(session) {
  const map = poolMap(session);
  const kinds = session.admin && groups();
  const sorting = select("Sort", SORTS, () => refresh(blocks));
  const state = select("State", HELD, () => refresh(blocks));
  const blocks = panel({
    load(get) {
      const [sort, order] = sorting.value.split(" ");
      return get("/blocks", { limit: LISTED, sort, order, state: state.value });
    },
    view({ data, has_more }) {
      if (data.length) return [blockRows(data), has_more && h("p.note", `The first ${LISTED}.`)];
      return state.value ? empty("No block is in that state", "Try another.") : nothingCached();
    },
  });

  const { element: result, attempt } = outcome();
  async function clear() {
    const consequence =
      "All your blocks and pins under this salt go, with the text of your recent requests. " +
      "Running requests are unharmed.";
    if (!(await confirmed("Clear your cache?", consequence, "Clear"))) return;
    attempt(async () => {
      const deleted = await call("DELETE", cachePath(""));
      refresh();
      return deletion(deleted);
    });
  }
  const audit = () =>
    attempt(async () => {
      const { ok, problems } = await call("GET", cachePath("/audit"));
      return ok ? "The audit found no problems." : h("span.problem", problems.join("; "));
    });

  const actions = h(
    "div.controls.actions",
    result,
    session.admin && h("button", { onclick: audit, title: "Generation pauses meanwhile" }, "Audit"),
    h("button.danger", { onclick: clear }, "Clear my cache…"),
  );
  const element = h(
    "div.stack.wide",
    card("Pool map", map.controls, map.element, actions),
    kinds && card("Groups", null, kinds.element),
    card("Your blocks", [sorting, state], blocks.element),
  );
  return { element, panels: [map, blocks, kinds].filter(Boolean) };
}
