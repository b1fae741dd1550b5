"""Turn a JSONL file of prompts into safetensors shards of hidden states. Run it again to resume.

A line is {"prompt": TEXT_OR_TOKEN_IDS} or {"messages": [...]}. Line 7 becomes the float32 tensor
"7.LAYER" for each layer, and "7.token_ids".
"""

import argparse
import base64
import fcntl
import hashlib
import json
import os
import sys
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import safetensors.numpy
from tqdm import tqdm

FIELDS = {"prompt", "messages", "tools", "chat_template_kwargs"}  # of a line; others are ignored

url = os.getenv("KVLENS_URL", "http://127.0.0.1:8000").rstrip("/").removesuffix("/v1")
# This client waits and retries when the queue is full or a connection drops.
client = openai.OpenAI(base_url=f"{url}/v1", api_key=os.getenv("KVLENS_API_KEY") or "none")


def parse_arguments():
    def positive(text):
        if int(text) < 1:
            raise ValueError
        return int(text)

    def layers(text):
        return text if text == "all" else sorted({int(layer) for layer in text.split(",")})

    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("prompts", type=Path, help="a JSONL file")
    add("folder", type=Path, help="where the shards go")
    add("--layers", type=layers, default=[-1], help="such as 8,16 or all; by default the last")
    add("--pooling", choices=["none", "last", "mean"], default="none")
    add("--shard-prompts", type=positive, default=1000, help="end a shard at this many prompts")
    add("--shard-mib", type=positive, default=256, help="or once it is this big")
    add("--concurrency", type=positive, default=8, help="requests in flight")
    add("--cache-write", action="store_true", help="cache the prompts, for long shared prefixes")
    return parser.parse_args()


def read_prompts(path):
    """Each line's part of a request, by line number."""
    data = path.read_bytes()
    if data.startswith((b"\xff\xfe", b"\xfe\xff")):
        sys.exit(f"{path} is in UTF-16. Save it as UTF-8.")
    prompts = {}
    for number, line in enumerate(data.removeprefix(b"\xef\xbb\xbf").splitlines(), 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line.decode())
            fields = row.keys() & FIELDS if isinstance(row, dict) else ()
            prompts[number] = {name: row[name] for name in fields if row[name] is not None}
            # Python parses NaN and lone surrogates, which no request can carry.
            json.dumps(prompts[number], ensure_ascii=False, allow_nan=False).encode()
        except ValueError as error:
            sys.exit(f"{path}, line {number}: not JSON in UTF-8: {getattr(error, 'msg', error)}.")
        if ("prompt" in prompts[number]) == ("messages" in prompts[number]):
            sys.exit(f'{path}, line {number}: give an object with either "prompt" or "messages".')
    return prompts or sys.exit(f"{path} has no prompts.")


class Shards:
    """The only record of progress. A shard appears whole or not at all, and says what made it."""

    def __init__(self, folder, prompts, settings):
        self.folder, self.prompts, self.settings = folder, prompts, settings
        self.lines, self.tensors, self.size = [], {}, 0  # of the shard that is being filled
        self.partial = folder / "shard.partial"

    def __enter__(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        self.handle = os.open(self.folder, os.O_RDONLY)
        try:
            fcntl.flock(self.handle, fcntl.LOCK_EX | fcntl.LOCK_NB)  # even a kill releases it
        except BlockingIOError:
            sys.exit(f"Another job is writing to {self.folder}.")
        self.partial.unlink(missing_ok=True)
        return self

    def __exit__(self, kind, *_):
        if kind in (None, SystemExit):  # what came before a bad line is good
            self.write()
        os.close(self.handle)

    def metadata(self, lines):
        # Only a shard's own lines count, so a bad line may be mended, and new ones appended.
        text = json.dumps([(line, self.prompts.get(line)) for line in lines], sort_keys=True)
        return self.settings | {"input": hashlib.sha256(text.encode()).hexdigest()}

    def finished_lines(self):
        finished = set()
        for path in sorted(self.folder.glob("lines-*.safetensors")):
            try:
                with safetensors.safe_open(path, "np") as shard:
                    names, found = shard.keys(), shard.metadata()
            except safetensors.SafetensorError as error:
                sys.exit(f"{path} is damaged ({error}). Delete it to have it made again.")
            lines = sorted({int(name.partition(".")[0]) for name in names})
            for name, now in self.metadata(lines).items():
                if found[name] != now:
                    change = (
                        f"{name} has changed since {path} was made, from {found[name]} to {now}"
                    )
                    sys.exit(f"The {change}. Use another folder, or delete the outdated shards.")
            finished.update(lines)
        return finished

    def add(self, line, tensors):
        self.tensors |= {f"{line}.{name}": tensor for name, tensor in tensors.items()}
        self.size += sum(tensor.nbytes for tensor in tensors.values())
        self.lines.append(line)

    def write(self):
        if not self.lines:
            return
        with self.partial.open("wb") as file:
            file.write(safetensors.numpy.save(self.tensors, self.metadata(self.lines)))
            file.flush()
            os.fsync(file.fileno())
        self.partial.rename(self.folder / f"lines-{self.lines[0]:09}.safetensors")
        os.fsync(self.handle)
        self.lines, self.tensors, self.size = [], {}, 0


def fetch(prompt, where, args):
    """A prompt's tensors, and the settings that made them."""
    body = {"layers": args.layers, "pooling": args.pooling, "encoding_format": "base64"}
    body["cache_write"] = args.cache_write  # or a scan would evict what other callers reuse
    try:
        response = client.post("/hidden_states", body=body | prompt, cast_to=object)
    except openai.APIError as error:
        cause = error.body["message"] if isinstance(error.body, dict) else error.message
        sys.exit(f"{where}: {cause}")
    item, *others = response["data"]
    if others:
        sys.exit(f"{where}: a line holds one prompt, not a list of them.")
    tensors = {"token_ids": np.array(item["token_ids"], np.int32)}
    shape = (len(item["token_ids"]), -1) if args.pooling == "none" else -1
    for layer, data in item["hidden_states"].items():
        tensors[layer] = np.frombuffer(base64.b64decode(data), "<f4").reshape(shape)
    # The fingerprint changes with the weights, the dtype, and all else that can change a bit.
    model = f"{response['model']} ({response['system_fingerprint']})"
    return tensors, {"model": model, "layer list": str(args.layers), "pooling": args.pooling}


def in_order(function, items, concurrency):
    """Like `Executor.map`, which would start every call at once and hold all their results."""
    with ThreadPoolExecutor(concurrency) as pool:
        pending = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) == concurrency:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def export(args):
    prompts = read_prompts(args.prompts)
    _, settings = fetch({"prompt": [0], "cache_write": False}, url, args)

    def compute(line):
        tensors, now = fetch(prompts[line], f"{args.prompts}, line {line}", args)
        if now != settings:
            sys.exit(f"The model has changed, from {settings['model']} to {now['model']}.")
        return line, tensors

    with Shards(args.folder, prompts, settings) as shards:
        lines = sorted(prompts.keys() - shards.finished_lines())
        with tqdm(total=len(prompts), initial=len(prompts) - len(lines), unit="prompt") as bar:
            for line, tensors in in_order(compute, lines, args.concurrency):
                shards.add(line, tensors)
                if len(shards.lines) == args.shard_prompts or shards.size >= args.shard_mib << 20:
                    shards.write()
                bar.update()
    print(f"{args.folder} has all {len(prompts)} prompts, {len(lines)} of them from this run.")


if __name__ == "__main__":
    try:
        export(parse_arguments())
    except OSError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("Stopped. Run the same command to resume.")
