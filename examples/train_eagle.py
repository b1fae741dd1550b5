"""Train an EAGLE-3 head on a running server's own replies and hidden states.

kvlens serve HuggingFaceTB/SmolLM2-135M-Instruct --hidden-layers 2,20,29
python examples/train_eagle.py my-head
kvlens serve HuggingFaceTB/SmolLM2-135M-Instruct --speculator my-head
"""

import argparse
import random
from pathlib import Path

import torch
from eagle import data
from eagle.head import Head, Sample, Whitening, power, rms
from rich.progress import track
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional
from transformers import AutoModelForCausalLM

BATCH, DEPTHS, RATE = 6, 3, 0.003
COMMON, OTHERS = 3072, 1024  # tokens that a sample is scored on, besides its own
TEMPERATURE = (
    0.8  # of the target's distribution: a little sharper, since only the best token counts
)
STATE_LOSS = 0.2  # the weight of the squared distance from the target's final state


def arguments() -> argparse.Namespace:
    def count(text):
        if int(text) < 1:
            raise ValueError
        return int(text)

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, held_out = parser.add_argument, Path(__file__).parent / "eagle/held_out.jsonl"
    add("folder", type=Path, help="where the head goes")
    add("--data", type=Path, help="where replies are kept (default: FOLDER-data)")
    add("--model", help="the served model's folder or Hub id (default: its name in the API)")
    add("--prompts", type=Path, help='lines of {"prompt": TEXT} (default: the model invents them)')
    add("--held-out", type=Path, default=held_out, help="such a file, to measure acceptance on")
    add("--samples", type=count, default=1400, help="prompts to train on (default: %(default)s)")
    add("--max-tokens", type=count, default=160, help="in a reply (default: %(default)s)")
    add("--epochs", type=count, default=4, help="(default: %(default)s)")
    add("--draft-vocab", type=count, default=8192, help="tokens to draft (default: %(default)s)")
    return parser.parse_args()


def load(paths: list[Path], layers: list[int], final: int) -> list[Sample]:
    samples = []
    for file in map(load_file, paths):
        tokens, start = file["tokens"], int(file["reply_start"])
        if len(tokens) > start + DEPTHS:
            taps = torch.cat([file[str(layer)] for layer in layers], 1)
            samples.append(Sample(tokens, start, taps, file[str(final)]))
    if not samples:
        raise SystemExit(f"There is no reply of more than {DEPTHS + 1} tokens to use.")
    return samples


def by_frequency(samples: list[Sample], vocab_size: int) -> Tensor:
    """Every token, by how many samples have it. A tokenizer's order is a prior for rare ones."""
    counts = torch.cat([sample.tokens.unique() for sample in samples]).bincount(
        minlength=vocab_size
    )
    return (counts + 3 * len(samples) / (100 + torch.arange(vocab_size))).argsort(descending=True)


def reply_rows(samples: list[Sample], field: str, shift: int = 0) -> Tensor:
    """A field at every other position of the first replies, or `shift` positions from there."""
    rows = [(getattr(s, field), torch.arange(s.start, len(s.tokens), 2)) for s in samples[:300]]
    return torch.cat([values[positions + shift] for values, positions in rows])


class Shampoo:
    """Momentum, whitened along a matrix's shorter side by its recent gradients."""

    def __init__(self, weight: Tensor) -> None:
        self.weight, self.momentum, self.spread = weight, 0, 0

    @torch.no_grad()
    def step(self, number: int, rate: float) -> None:
        weight, gradient = self.weight, self.weight.grad
        if len(weight) > weight.shape[1]:
            weight, gradient = weight.T, gradient.T
        self.momentum = 0.85 * self.momentum + gradient
        if number < 8 or number % 2 == 0:
            self.spread = 0.9 * self.spread + gradient @ gradient.T
        if number < 3 or number % 8 == 0:
            self.whiten = power(self.spread, -0.5, 1e-3)
        update = self.whiten @ (gradient + 0.85 * self.momentum)
        weight -= update * (0.2 * rate / rms(update))  # about as far as Adam would go


def loss(head: Head, sample: Sample, depths: int, output: Tensor, vocabulary: Tensor) -> Tensor:
    """Summed over rows. The softmax is over part of the vocabulary, which halves a step's cost."""
    others = vocabulary[torch.randint(len(vocabulary), (OTHERS,))]
    scored = torch.cat([vocabulary[:COMMON], others, sample.tokens]).unique()
    final, ours = sample.final[sample.start :].float(), head.white.output[scored]
    wanted = (final / TEMPERATURE @ output[scored].T).softmax(1)
    final, total = final @ head.white.for_final, 0
    for depth, states in enumerate(head(sample, depths)):
        total += functional.cross_entropy(states @ ours.T, wanted[depth:], reduction="sum")
        total += STATE_LOSS * (states - final[depth:]).square().sum()
    return total


def train(head: Head, samples: list[Sample], epochs: int, output: Tensor, vocabulary: Tensor):
    matrices = [Shampoo(weight) for weight in head.parameters() if weight.dim() == 2]
    adam = torch.optim.Adam([w for w in head.parameters() if w.dim() == 1], betas=(0.9, 0.95))
    order = [sample for _ in range(epochs) for sample in random.sample(samples, len(samples))]
    batches = [order[first : first + BATCH] for first in range(0, len(order), BATCH)]
    for number, batch in enumerate(track(batches, "Training")):
        rows = sum(len(sample.tokens) - sample.start for sample in batch)
        # The first drafted token matters most, so only one sample of a batch goes deeper.
        for index, sample in enumerate(batch):
            (loss(head, sample, 1 if index else DEPTHS, output, vocabulary) / rows).backward()
        rate = RATE * min((number + 1) / 5, 1, (1 - number / len(batches)) / 0.7)
        adam.param_groups[0]["lr"] = rate
        adam.step()
        for matrix in matrices:
            matrix.step(number, rate)
        head.zero_grad()


@torch.no_grad()
def report(head: Head, samples: list[Sample], vocabulary: Tensor) -> None:
    """At each depth, how often a greedy draft is the target's token, if those before it were."""
    output, hits = head.white.output[vocabulary], []
    for sample in samples:
        rows = len(sample.tokens) - sample.start - DEPTHS
        drafts = [vocabulary[(x[:rows] @ output.T).argmax(1)] for x in head(sample, DEPTHS)]
        wanted = sample.tokens[sample.start + 1 :].unfold(0, DEPTHS, 1)
        hits.append(torch.stack(drafts, 1) == wanted)
    tried = sum(map(len, hits))
    for depth, accepted in enumerate(torch.cat(hits).cumprod(1).sum(0).tolist(), 1):
        print(f"Depth {depth}: {accepted} of {tried} accepted ({accepted / max(tried, 1):.1%})")
        tried = accepted


def main() -> None:
    args = arguments()
    held_out_prompts = data.read_prompts(args.held_out)
    prompts = range(args.samples)
    if args.prompts:
        given = [text for text in data.read_prompts(args.prompts) if text not in held_out_prompts]
        prompts = given[: args.samples]
    name = args.model or data.served_model()
    try:
        target = AutoModelForCausalLM.from_pretrained(
            name, use_safetensors=True, trust_remote_code=False
        ).requires_grad_(False)
    except (OSError, ValueError) as error:
        raise SystemExit(f"Cannot load {name}; give its folder as --model. {error}") from None
    config, output = target.config, target.get_output_embeddings().weight.float()
    embedding = target.get_input_embeddings().weight.float()
    del target
    # An early layer says which token it was, and late ones what comes next.
    final = config.num_hidden_layers
    layers = sorted({final // 15, 2 * final // 3, final - 1})
    print("Harvesting is free if the server has --hidden-layers", ",".join(map(str, layers)))
    folder = args.data or Path(f"{args.folder.resolve()}-data")
    samples, held_out = (
        load(data.collect(folder, part, [*layers, final], args.max_tokens), layers, final)
        for part in (prompts, held_out_prompts)
    )

    random.seed(0)
    torch.manual_seed(0)
    torch.set_flush_denormal(True)  # a softmax makes many, and products of them are slow
    ranked = by_frequency(samples, config.vocab_size)
    vocabulary = ranked[: args.draft_vocab]
    white = Whitening(embedding, output, ranked[:4096], reply_rows(samples, "taps", -1).float())
    for sample in track(samples + held_out, "Whitening"):
        sample.taps[:] = sample.taps.float() @ white.for_taps
    head = Head(white, inner=2 * output.shape[1])
    head.start_from(
        taps=reply_rows(samples, "taps", -1).float(),
        before=reply_rows(samples, "tokens", -1),
        tokens=reply_rows(samples, "tokens"),
        final=reply_rows(samples, "final").float(),
    )
    train(head, samples, args.epochs, output, vocabulary)
    head.save(args.folder, vocabulary.sort().values, layers, name, config)
    print(f"Saved {args.folder}. On {len(held_out)} held-out replies:")
    report(head, held_out, vocabulary)


if __name__ == "__main__":
    main()
