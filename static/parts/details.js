// A block or a request: as a row of a list, and in full in the drawer.

import { cachePath, call, unlessGone } from "../core/api.js";
import { h } from "../core/dom.js";
import { count, duration, moment, number } from "../core/format.js";
import { refresh } from "../core/poll.js";
import { confirmed, openDrawer } from "./drawer.js";
import { diagnosis, missTag } from "./miss.js";
import { shaded, text } from "./text.js";
import { bar, empty, facts, hitParts, legend, outcome, panel, stateTag } from "./widgets.js";

const SHOWN_PROMPTS = 32;

/** The whole row opens it, unless the click ended a selection of its text. */
function row(selector, key, open, label, ...cells) {
  const onclick = ({ target }) => {
    if (target.closest("button") || getSelection().isCollapsed) open(key);
  };
  return h(selector, { key, onclick }, h("button.link", label), cells);
}

export const requestRows = (requests) => h("ul.rows.requests", requests.map(requestRow));
export const blockRows = (blocks) => h("ul.rows.blocks", blocks.map(blockRow));

function requestRow(request) {
  const { cached_tokens: cached, prompt_tokens: total, status } = request;
  const started = request.timings.first_token != null;
  return row(
    "li",
    request.id,
    openRequest,
    moment(request.created_at),
    h(
      "div.tags",
      started && missTag(request.miss),
      request.tier && request.tier !== "device" && h("span.tag", `from ${request.tier}`),
      status !== "finished" && h("span.tag", status),
      request.prompt_count > 1 && h("span.tag", count(request.prompt_count, "prompt")),
      request.prompt_cache_key && h("span.note.key", text(request.prompt_cache_key)),
    ),
    h("div.text", started ? shaded(request.excerpt) : h("span.note", "No token computed yet.")),
    h(
      "div.amount",
      h("span", `${number(cached)} of ${number(total)} cached`),
      bar(hitParts(cached, total)),
    ),
  );
}

const blockRow = (block) =>
  row(
    "li",
    block.hash,
    openBlock,
    h("code", block.hash.slice(0, 8)),
    h("div.tags", stateTag(block.state), h("span.note", `depth ${number(block.depth)}`)),
    h("div.text.prompt.brief", text(block.text)),
    h("div.amount", count(block.hits, "hit")),
  );

export function openRequest(id) {
  const details = panel({
    load: (get) => get(`/requests/${encodeURIComponent(id)}`).catch(unlessGone),
    view(request) {
      details.manual = request?.status !== "running";
      return request
        ? describeRequest(request)
        : empty("This request is forgotten", "Only recent requests are kept.");
    },
  });
  openDrawer({ title: "Request", element: details.element, panels: [details] });
}

function describeRequest(request) {
  const { prompts, timings } = request;
  const loads = Object.entries(request.loaded_tokens);
  const unshown = prompts.length - SHOWN_PROMPTS;
  return h(
    "div.stack",
    prompts.slice(0, SHOWN_PROMPTS).map((prompt) => describePrompt(prompt, prompts.length)),
    unshown > 0 && h("p.note", `And ${count(unshown, "more prompt")}.`),
    facts({
      Arrived: moment(request.created_at),
      Status: request.status,
      Generated: count(request.completion_tokens, "token"),
      Queued: duration(timings.queued),
      "First token": duration(timings.first_token),
      Total: duration(timings.total),
      Route: text(request.route),
      "Hit from": request.tier,
      Loaded: loads.map(([tier, tokens]) => `${number(tokens)} from ${tier}`).join(", ") || null,
      prompt_cache_key: request.prompt_cache_key && text(request.prompt_cache_key),
      "Response id": h("code", request.id),
      "Request id": h("code", text(request.request_id)),
    }),
  );
}

function describePrompt(prompt, batch) {
  const heading = batch > 1 && h("h3", `Prompt ${prompt.index + 1} of ${number(batch)}`);
  if (prompt.cached_tokens == null) return [heading, h("p.note", "It has not started.")];
  const parts = hitParts(prompt.cached_tokens, prompt.prompt_tokens);
  const excerpt = shaded(prompt.excerpt, { multiline: true });
  return [heading, diagnosis(prompt.miss), bar(parts), legend(parts), excerpt];
}

/** What came of a DELETE. */
export function deletion({ deleted_blocks, pending_tiers }) {
  const words = `Deleted ${count(deleted_blocks, "block")}.`;
  if (!pending_tiers) return words;
  return h("span.problem", `${words} The server is still trying on: ${pending_tiers.join(", ")}.`);
}

export function openBlock(hash) {
  const { element: result, attempt } = outcome();
  async function remove() {
    const consequence =
      "Every block after it goes too, with their pins and their text in recent requests. " +
      "Running requests are unharmed.";
    if (!(await confirmed("Delete this block?", consequence, "Delete"))) return;
    attempt(async () => {
      const deleted = await call("DELETE", cachePath(`/blocks/${hash}`));
      refresh(details);
      return deletion(deleted);
    });
  }
  const details = panel({
    load: (get) => get(`/blocks/${hash}`).catch(unlessGone),
    view(block) {
      details.manual = !block;
      return block
        ? describeBlock(block, remove)
        : empty("This block is gone", "It was evicted, deleted, or replaced by a longer one.");
    },
  });
  openDrawer({
    title: "Block",
    element: h("div.stack", result, details.element),
    panels: [details],
  });
}

function describeBlock(block, remove) {
  const parent = block.parent_hash;
  const multiline = { multiline: true };
  return h(
    "div.stack",
    h(
      "div.prompt.long",
      h("span.note", text(block.text_before, multiline)),
      h("span.hit", text(block.text, multiline)),
    ),
    facts({
      State: stateTag(block.state),
      Hits: number(block.hits),
      "Held by": count(block.ref_count, "request or pin", "requests or pins"),
      Tokens: `${block.token_ids.length}${block.partial ? ", a partial block" : ""}`,
      Depth: number(block.depth),
      Parent: parent
        ? h("button.link", { onclick: () => openBlock(parent) }, h("code", parent.slice(0, 8)))
        : "None: a first block",
      Created: moment(block.created_at),
      "Last used": moment(block.last_used_at),
      Holds: `${block.groups.join(", ")} on ${block.tier}`,
      "Loaded from": block.loaded_from,
    }),
    facts({ Hash: h("code", block.hash), "Token ids": h("code", block.token_ids.join(" ")) }),
    h("h3", `Children (${number(block.child_count)})`),
    block.children.length ? blockRows(block.children) : h("p.note", "Nothing follows it."),
    h("h3", "Latest requests that used it"),
    block.requests.length ? requestRows(block.requests) : h("p.note", "None is remembered."),
    h("div", h("button.danger", { onclick: remove }, "Delete block…")),
  );
}
