// For an admin: what each group has of the pool.

import { bytes, number } from "../../core/format.js";
import { panel, table } from "../../parts/widgets.js";

const KINDS = { tokens: "Every token", window: "Windows", state: "States" };
const COLUMNS = {
  Group: (group) => group.name,
  Keeps: (group) => KINDS[group.kind],
  "Page size": (group) => bytes(group.page_bytes),
  Cached: (group) => number(group.cached_pages),
  "In use": (group) => number(group.in_use_pages),
  Pinned: (group) => number(group.pinned_pages),
  Memory: (group) => bytes(group.used_bytes),
};

export const groups = () =>
  panel({ load: (get) => get(""), view: (stats) => table(COLUMNS, stats.groups) });
