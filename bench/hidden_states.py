"""Hidden states through HTTP, in each encoding, beside a forward pass of transformers.

    python bench/hidden_states.py

Nine tenths of each prompt are cached. `last` computes the same tenth and returns one row, so it is
the limit for the others. transformers runs the base model alone, on the same cores.
"""

import statistics
import timeit
from collections.abc import Iterator

import torch
from serving import HIDDEN, SMOL, Server, passage, print_table, serving
from transformers import AutoModel

LENGTHS, ROUNDS = (100, 1000), 5
DTYPES = "bfloat16", "float32"  # the first is what transformers takes by default
FORMS = {
    "`float`": {},
    "`base64`": {"encoding_format": "base64"},
    "`safetensors`": {"encoding_format": "safetensors"},
    "`last`, the limit": {"pooling": "last"},
}


def forward_ms(dtype: str) -> Iterator[float]:
    model = AutoModel.from_pretrained(SMOL, dtype=dtype)
    with torch.inference_mode():
        for length in LENGTHS:
            ids = torch.tensor([passage(length)])
            runs = timeit.repeat(lambda ids=ids: model(ids, use_cache=False), number=1, repeat=2)
            yield 1e3 * min(runs)


def rows(server: Server, length: int, theirs: list[float]) -> Iterator[list[str | float]]:
    prefix = passage(length * 9 // 10)
    server.milliseconds(HIDDEN, {"prompt": prefix})
    for label, fields in FORMS.items():
        bodies = [fields | {"prompt": prefix + passage(length // 10)} for _ in range(ROUNDS)]
        most, whole = (
            statistics.median(server.milliseconds(HIDDEN, body) for body in bodies)
            for _ in range(2)
        )
        yield [label, f"{length:,}", whole, most, *(f"{ms / most:.1f}×" for ms in theirs)]  # noqa: RUF001


def main() -> None:
    theirs = dict(zip(LENGTHS, zip(*map(forward_ms, DTYPES), strict=True), strict=True))
    print_table(["transformers, ms", *DTYPES], ([f"{n:,} tokens", *theirs[n]] for n in LENGTHS))
    with serving(SMOL, "--cache-memory", "1GiB") as server:
        head = ["", "Tokens", "Full hit, ms", "90% hit, ms", *(f"Beside {d}" for d in DTYPES)]
        print_table(head, (row for n in LENGTHS for row in rows(server, n, theirs[n])))


if __name__ == "__main__":
    main()
