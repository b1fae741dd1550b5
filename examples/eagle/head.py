"""An EAGLE-3 head in plain torch, made to learn from little data.

It works in whitened coordinates, where every direction learns at the same rate, and it starts as a
linear predictor that can already copy from its context. `save` folds the whitening in.
"""

import json
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional

HEAD_DIM, EPS = 64, 1e-5
# So large that all but the first 8 of a head's 32 pairs of dimensions hardly turn with position.
ROPE_THETA = 1e10
STILL = [dim for dim in range(HEAD_DIM) if dim % (HEAD_DIM // 2) >= 8]


class Sample(NamedTuple):
    tokens: Tensor  # a prompt, then its reply
    start: int  # of the reply
    taps: Tensor  # [token, layers * width]
    final: Tensor  # [token, width]: what the target's output layer reads


def power(matrix: Tensor, exponent: float, ridge: float) -> Tensor:
    """Of a symmetric matrix, whose eigenvalues are first raised by a share of their mean."""
    values, vectors = torch.linalg.eigh(matrix)
    return vectors * (values.clamp(min=0) + ridge * values.mean() + 1e-30) ** exponent @ vectors.T


def regress(x: Tensor, y: Tensor, ridge: float) -> Tensor:
    """The weight of a linear layer that takes x to about y."""
    return torch.linalg.solve(x.T @ x + ridge * len(x) * torch.eye(x.shape[1]), x.T @ y).T


def rms(x: Tensor) -> Tensor:
    return x.square().mean().sqrt()


def rotate(x: Tensor, positions: Tensor) -> Tensor:
    angles = positions[:, None] * ROPE_THETA ** -(torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)
    (a, b), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


class Whitening:
    """The head's fixed inputs and outputs, made from the target's embedding and output layer."""

    def __init__(self, embedding: Tensor, output: Tensor, common: Tensor, taps: Tensor) -> None:
        """`common` is some frequent tokens, and `taps` some rows of states."""
        output = output - output[common].mean(0)  # this shifts all logits alike
        spread = output[common].T @ output[common] / len(common)
        self.for_tokens = power(spread, -0.5, 0.01)
        self.output = output @ self.for_tokens
        self.for_final = power(spread, 0.5, 0.01)  # gives what `output` turns into the logits

        embedding = functional.rms_norm(embedding, embedding.shape[1:], eps=EPS)
        self.center = embedding[common].mean(0)
        self.for_tokens /= rms((embedding[common] - self.center) @ self.for_tokens)
        self.embedding = (embedding - self.center) @ self.for_tokens

        scales = taps.square().mean(0).rsqrt()  # a few dimensions are far larger than the rest
        scaled = taps * scales
        self.for_taps = scales[:, None] * power(scaled.T @ scaled / len(taps), -0.5, 0.1)
        self.for_taps /= rms(taps @ self.for_taps)


class Head(nn.Module):
    """Its modules have the format's names. Samples come with their taps whitened."""

    def __init__(self, white: Whitening, inner: int) -> None:
        super().__init__()
        self.white, width = white, white.output.shape[1]
        self.heads = max(2, width // HEAD_DIM)
        mixed = self.heads * HEAD_DIM
        self.fc = nn.Linear(len(white.for_taps), width, bias=False)
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(2 * width, mixed) for _ in range(3))
        self.o_proj = nn.Linear(mixed, width)
        self.gate_proj, self.up_proj = (nn.Linear(width, inner, bias=False) for _ in range(2))
        self.down_proj = nn.Linear(inner, width, bias=False)
        self.hidden_norm, self.post_attention_layernorm, self.norm = (
            nn.RMSNorm(width, EPS) for _ in range(3)
        )

    def forward(self, sample: Sample, depths: int) -> list[Tensor]:
        """What the output layer reads at each depth, for positions from `start + depth` on.

        A row is made of its token and a state for the position before. At depth 0 that is the
        target's. A deeper row has the head's own, and sees the rows that led to it, as in serving.
        """
        states, positions = self.fc(sample.taps[:-1].float()), torch.arange(1, len(sample.tokens))
        prompt = sample.start - 1  # rows that only give keys and values
        keys, values, outputs = [], [], []
        mask = positions[prompt:, None] >= positions
        for _ in range(depths):
            states = self.hidden_norm(states)
            x = torch.cat([self.white.embedding[sample.tokens[positions]], states], 1)
            keys.append(rotate(self._split(self.k_proj(x)), positions))
            values.append(self._split(self.v_proj(x)))
            x, states, positions, prompt = x[prompt:], states[prompt:], positions[prompt:], 0
            queries = rotate(self._split(self.q_proj(x)), positions)
            mixed = functional.scaled_dot_product_attention(
                queries, torch.cat(keys, 2), torch.cat(values, 2), mask
            )
            states = states + self.o_proj(mixed[0].transpose(0, 1).flatten(1))
            x = self.post_attention_layernorm(states)
            states = states + self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x))
            outputs.append(self.norm(states))
            states, positions = states[:-1], positions[1:]
            mask = torch.cat([mask[:-1], torch.eye(len(positions), dtype=torch.bool)], 1)
        return outputs

    def _split(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (self.heads, HEAD_DIM)).transpose(0, 1)[None]

    @torch.no_grad()
    def start_from(self, taps: Tensor, before: Tensor, tokens: Tensor, final: Tensor) -> None:
        """Each row has a token and its final state, and the token and whitened taps before it."""
        embedding, (mixed, width) = self.white.embedding, self.o_proj.weight.T.shape
        for linear in (self.q_proj, self.k_proj, self.v_proj, self.o_proj, self.down_proj):
            for weight in linear.parameters():
                weight *= 0.3 if weight.dim() == 2 else 0
        # Each attention head carries a slice of a token's embedding.
        slices, copying = torch.eye(mixed, width), max(1, self.heads // 3)
        self.v_proj.weight[:, :width] += slices

        # A row's own token reaches the residual stream only through attention. So most heads look
        # at their own row: equal queries and keys that turn fast agree best at no distance.
        for linear in (self.q_proj, self.k_proj):
            linear.bias.view(self.heads, HEAD_DIM)[copying:, :3] = 9
        # Those slices and the taps give a least-squares guess at the target's final state.
        own = slice(copying * HEAD_DIM, None)
        x = torch.cat([taps, embedding[tokens] @ slices[own].T], 1)
        wanted = final @ self.white.for_final
        mean = wanted.mean(0)
        guess = regress(x, wanted - mean, 0.3)
        from_taps, from_token = guess.tensor_split([taps.shape[1]], 1)
        unit = rms(taps @ from_taps.T)
        self.fc.weight[:] = from_taps / unit
        self.o_proj.weight[:, own] += from_token / unit
        self.o_proj.bias += mean / unit
        self.norm.weight[:] = rms(x @ guess.T + mean)

        # The other heads copy: they find the rows that follow this token, and vote for theirs.
        # The state's last dimensions name the token before, for their keys to match.
        size = len(STILL)
        self.fc.weight[-size:] = regress(taps, embedding[before, -size:], 0.01)
        queries, keys = (
            p.weight.view(self.heads, HEAD_DIM, -1) for p in (self.q_proj, self.k_proj)
        )
        queries[:copying, STILL, width - size : width] += 1.2 * torch.eye(size)
        keys[:copying, STILL, -size:] += 0.8 * torch.eye(size)
        self.o_proj.weight[:, : own.start] += 0.4 * slices[: own.start].T

    def save(self, folder: Path, vocabulary: Tensor, layers: list[int], model: str, config) -> None:
        """In the `speculators` format, with no embedding: a head then takes its target's."""
        white, trained, width = self.white, self.state_dict(), self.o_proj.out_features
        trained["input_layernorm.weight"] = torch.ones(width)
        for name in ("q_proj", "k_proj", "v_proj"):
            for_token, for_state = trained[f"{name}.weight"].chunk(2, 1)
            for_token = for_token @ white.for_tokens.T
            trained[f"{name}.weight"] = torch.cat([for_token, for_state], 1)
            trained[f"{name}.bias"] = trained[f"{name}.bias"] - for_token @ white.center
        weights = {
            "fc.weight": trained.pop("fc.weight") @ white.for_taps.T,
            "norm.weight": trained.pop("norm.weight"),
            "lm_head.weight": white.output[vocabulary],
            "d2t": vocabulary - torch.arange(len(vocabulary)),
            "t2d": torch.isin(torch.arange(config.vocab_size), vocabulary),
        }
        for name, weight in trained.items():
            part = "" if "norm" in name else "self_attn." if name[1] == "_" else "mlp."
            weights[f"layers.0.{part}{name}"] = weight
        settings = {
            "architectures": ["Eagle3DraftModel"],
            "speculators_model_type": "eagle3",
            "speculators_config": {
                "algorithm": "eagle3",
                "default_proposal_method": "greedy",
                "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 2}],
                "verifier": {"name_or_path": model, "architectures": config.architectures},
            },
            "draft_vocab_size": len(vocabulary),
            "eagle_aux_hidden_state_layer_ids": layers,
            "norm_before_residual": True,
            "transformer_layer_config": {
                "model_type": "llama",
                "vocab_size": config.vocab_size,
                "max_position_embeddings": config.max_position_embeddings,
                "num_hidden_layers": 1,
                "hidden_size": width,
                "intermediate_size": self.up_proj.out_features,
                "num_attention_heads": self.heads,
                "num_key_value_heads": self.heads,
                "head_dim": HEAD_DIM,
                "attention_bias": True,
                "rms_norm_eps": EPS,
                "rope_parameters": {"rope_type": "default", "rope_theta": ROPE_THETA},
            },
        }
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(settings, indent=2) + "\n")
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
