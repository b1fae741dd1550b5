"""What `--quantization int8` does to perplexity, through HTTP.

    python bench/perplexity.py [MODEL] [--text FILE ...] [--tokens 8192]

With no file, the text is Python's language reference, from `pydoc_data`. It prints Markdown for
docs/quantization.md.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from serving import COMPLETIONS, SMOL, Server, print_table, serving

WINDOW = 1024  # tokens that are scored together; each window starts with no context


def post(server: Server, path: str, **body: Any) -> Any:
    return server.http.post(path, json=body).raise_for_status().json()


def score(server: Server, text: str, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each token's log-probability, and the likeliest token in its place."""
    tokens = post(server, "/tokenize", prompt=text[: 16 * count])["tokens"][:count]
    if len(tokens) < 2:
        raise SystemExit("A text must have at least 2 tokens.")
    logprobs, likeliest = [], []
    for start in range(0, len(tokens), WINDOW):
        body = {"prompt": tokens[start : start + WINDOW], "max_tokens": 0, "echo": True}
        scores = post(server, COMPLETIONS, **body, logprobs=1)["choices"][0]["logprobs"]
        logprobs += scores["token_logprobs"][1:]
        likeliest += [max(top, key=top.get) for top in scores["top_logprobs"][1:]]
    return np.array(logprobs), np.array(likeliest)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", nargs="?", default=SMOL)
    parser.add_argument("--text", nargs="+", type=Path, default=[], help="files in UTF-8")
    parser.add_argument("--tokens", type=int, default=8192, help="from the start of each text")
    options = parser.parse_args()
    try:
        texts = {path.name: path.read_text("utf-8-sig") for path in options.text}
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read a text: {error}")
    texts = texts or {"Python reference": "\n".join(topics.values())}

    runs = []
    for flags in ([], ["--quantization", "int8"]):
        with serving(options.model, "--cache-tokens", str(2 * WINDOW), *flags) as server:
            runs.append([score(server, text, options.tokens) for text in texts.values()])
    rows = []
    for name, (wide, wide_tops), (narrow, narrow_tops) in zip(texts, *runs, strict=True):
        losses = wide - narrow
        cells = (
            *(Path(options.model).name, name, len(losses)),
            *(f"{np.exp(-logprobs.mean()):.2f}" for logprobs in (wide, narrow)),
            f"{np.expm1(losses.mean()):+.2%} ± {losses.std() / len(losses) ** 0.5:.2%}",
            f"{np.mean(wide_tops == narrow_tops):.1%}",
        )
        rows.append(cells)
    head = ["Model", "Text", "Tokens", "bfloat16", "int8", "Change", "Same likeliest token"]
    print_table(head, rows)


if __name__ == "__main__":
    main()
