"""Training data: a kvlens server's replies, and their hidden states."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from pathlib import Path

import httpx
import safetensors.torch
import torch
from rich.progress import track

AT_ONCE = 64

# The model finishes each of these into a prompt, so that no data set is needed.
OPENINGS = """
What is|What are the|What is the difference between|What would happen if|What should I
How do I|How does|How can we|How many|Why do|Why is|Who was|When did|Where can I|Which|Is it
Explain|Explain how|Explain why|Describe|Describe the|Tell me about|Can you explain
Could you help me|Give me|Give three|List five|Suggest some|Compare|Summarize the|Discuss the
Provide a|Create a|Write a|Write a short story about|Write a poem about|Write an email to
Write a paragraph on|Write a Python function that|Write a program to|I need|I want to|I'm planning
My friend|Imagine|Rewrite this sentence:|Solve|If a|In history,|In biology,|In physics,|In cooking,
"""

url = os.getenv("KVLENS_URL", "http://127.0.0.1:8000").rstrip("/").removesuffix("/v1")
headers = {"Authorization": f"Bearer {os.getenv('KVLENS_API_KEY') or 'none'}"}
http = httpx.Client(base_url=f"{url}/v1", headers=headers, timeout=None)


def call(method: str, route: str, **body) -> httpx.Response:
    try:
        response = http.request(method, route, json=body or None)
    except httpx.TransportError as error:
        raise SystemExit(f"No answer from a kvlens server at {url}: {error}") from None
    if response.is_error:
        raise SystemExit(f"The server refused {route}: {response.text}")
    return response


def served_model() -> str:
    return call("GET", "/models").json()["data"][0]["id"]


def read_prompts(path: Path) -> list[str]:
    """A file with a line such as {"prompt": "Why is the sky blue?"} for each."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
        return [str(json.loads(line)["prompt"]) for line in lines if line.strip()]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise SystemExit(f'Cannot read {path} as lines of {{"prompt": TEXT}}: {error!r}') from None


def invent_prompt(seed: int) -> str:
    openings = OPENINGS.strip().replace("\n", "|").split("|")
    opening = openings[seed % len(openings)]
    response = call(
        "POST",
        "/chat/completions",
        messages=[{"role": "user", "content": opening}],
        continue_final_message=True,
        add_generation_prompt=False,
        max_tokens=32,
        min_p=0.005,
        seed=seed,
        stop=["?", ".", "\n"],
        include_stop_str_in_output=True,
    )
    return (opening + response.json()["choices"][0]["message"]["content"]).strip()


def harvest(prompt: str, layers: list[int], max_tokens: int) -> dict[str, torch.Tensor]:
    """A prompt's tokens and its greedy reply's, with a row for each in `layers`."""
    reply = call(
        "POST",
        "/chat/completions",
        messages=[{"role": "user", "content": prompt}],
        temperature=0,
        max_tokens=max_tokens,
        return_token_ids=True,
    ).json()
    # The last token was sampled but never computed. Without it, every row is in the cache.
    tokens = reply["prompt_token_ids"] + reply["choices"][0]["token_ids"][:-1]
    response = call(
        "POST", "/hidden_states", prompt=tokens, layers=layers, encoding_format="safetensors"
    )
    states = safetensors.torch.load(response.content)
    return {str(layer): states[f"0.{layer}"] for layer in layers} | {
        "tokens": torch.tensor(tokens),
        "reply_start": torch.tensor(len(reply["prompt_token_ids"])),
    }


def collect(
    folder: Path, prompts: list[str] | range, layers: list[int], max_tokens: int
) -> list[Path]:
    """A file for each prompt, or for each seed of one to invent. Earlier runs' files are kept."""
    folder.mkdir(parents=True, exist_ok=True)
    settings = served_model(), layers, max_tokens
    names = {prompt: sha256(repr((prompt, settings)).encode()).hexdigest() for prompt in prompts}
    paths = {prompt: folder / f"{name[:24]}.safetensors" for prompt, name in names.items()}

    def write(prompt):
        text = invent_prompt(prompt) if isinstance(prompt, int) else prompt
        unfinished = paths[prompt].with_suffix(".part")
        safetensors.torch.save_file(harvest(text, layers, max_tokens), unfinished)
        unfinished.replace(paths[prompt])

    missing = [prompt for prompt, path in paths.items() if not path.exists()]
    print(f"{len(paths) - len(missing)} of {len(paths)} replies are in {folder}")
    with ThreadPoolExecutor(AT_ONCE) as pool:
        for _ in track(pool.map(write, missing), "Generating", len(missing), disable=not missing):
            pass
    return list(paths.values())
