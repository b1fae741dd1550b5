// Looks a prompt up as it is typed, and runs it to show that the prediction holds.

import { cachePath, read, stream } from "../core/api.js";
import { h, render } from "../core/dom.js";
import { clock, count, duration, number } from "../core/format.js";
import { refresh } from "../core/poll.js";
import { openRequest } from "../parts/details.js";
import { diagnosis } from "../parts/miss.js";
import { NO_PROMPT, pinPrompt, promptFields } from "../parts/prompt-fields.js";
import { shaded, text } from "../parts/text.js";
import {
  afterTyping,
  bar,
  card,
  empty,
  facts,
  form,
  hitParts,
  legend,
  outcome,
  panel,
} from "../parts/widgets.js";

const EXAMPLE =
  "You are the help desk of a city library. Answer in two sentences at most. Books are lent " +
  "for three weeks, and may be renewed twice unless another reader has reserved them. The " +
  "reading room opens at nine and closes at eight, and on Sundays the building is shut.";

export function playground() {
  const lookUp = afterTyping(() => refresh(prediction));
  const fields = promptFields(lookUp);
  const limit = h("input", { type: "number", min: 1, value: 64, required: true });
  const stop = h("button", { type: "button", hidden: true }, "Stop");
  const reply = h("div.stack", h("p.note", "Run the prompt to see what it really gets."));
  const { element: result, attempt } = outcome();

  const prediction = panel({
    manual: true,
    load: () => fields.body() && read(cachePath("/lookup"), fields.body()),
    view: (found) =>
      found
        ? describe(found)
        : empty("Start typing", "The prompt is looked up as you type, which changes nothing."),
  });

  async function run() {
    const body = fields.body();
    if (!body) return NO_PROMPT;
    const abort = new AbortController();
    [stop.hidden, stop.onclick] = [false, () => abort.abort()];
    try {
      await generate({ ...body, max_tokens: limit.valueAsNumber }, abort.signal, reply);
    } catch (error) {
      if (!abort.signal.aborted) throw error;
      return "Stopped.";
    } finally {
      stop.hidden = true;
      refresh(prediction);
    }
  }

  function example() {
    fields.fill(
      `The time is ${clock(Date.now() / 1000)}. ${EXAMPLE}`,
      "How long may I keep a book?",
    );
    attempt(() => "Run it, then load the example again: its time will have changed.");
  }

  const pin = () => attempt(() => pinPrompt(fields.body(), 3600).finally(lookUp));
  const editor = form(
    () => attempt(run),
    fields.element,
    h(
      "div.controls",
      h("button.primary", { title: "Ctrl+Enter" }, "Run"),
      stop,
      h("button", { type: "button", onclick: pin }, "Pin for an hour"),
      h("label.controls.note", "Max tokens", limit),
    ),
    result,
  );
  editor.onkeydown = ({ key, ctrlKey, metaKey }) => {
    if (key === "Enter" && (ctrlKey || metaKey)) editor.requestSubmit();
  };
  const element = h(
    "div.columns.playground",
    card("Playground", h("button", { onclick: example }, "Load an example"), editor),
    card("If you ran it now", null, prediction.element),
    card("Last run", null, reply),
  );
  return { element, panels: [prediction] };
}

function describe(found) {
  const { blocks, cached_text_length: cut, prompt_tokens, loadable_tokens, miss } = found;
  const cached = found.cached_tokens + loadable_tokens;
  const characters = [...blocks.map((block) => block.text).join("")]; // `cut` is in code points
  const excerpt = {
    cached: characters.slice(0, cut).join(""),
    computed: characters.slice(cut).join(""),
  };
  return h(
    "div.stack",
    h("h3", `${number(cached)} of ${count(prompt_tokens, "token")} would be cached`),
    bar(hitParts(cached, prompt_tokens)),
    legend(hitParts(cached, prompt_tokens)),
    loadable_tokens > 0 && h("p.note", `${number(loadable_tokens)} would come from a lower tier.`),
    shaded(excerpt, { multiline: true }),
    diagnosis(miss),
  );
}

async function generate(body, signal, target) {
  const path = body.messages ? "v1/chat/completions" : "v1/completions";
  const events = stream(path, { ...body, stream_options: { include_usage: true } }, signal);
  const start = performance.now();
  let [answer, wait] = ["", null];
  render(target);
  for await (const { id, choices, usage } of events) {
    const piece = choices[0]?.text ?? choices[0]?.delta?.content ?? "";
    if (piece) wait ??= (performance.now() - start) / 1000;
    answer += piece;
    render(
      target,
      h("div.prompt.long", text(answer, { multiline: true })),
      usage && [
        facts({
          Cached: `${number(usage.prompt_tokens_details.cached_tokens)} of ${count(usage.prompt_tokens, "token")}`,
          "First token": duration(wait),
          Generated: count(usage.completion_tokens, "token"),
        }),
        h("div", h("button.link", { onclick: () => openRequest(id) }, "Open this request")),
      ],
    );
  }
}
