"""Tensor parallelism, as a transform: from a model's spec to that of one rank's part of it.

A part is a narrower model: some of the heads, and some of each feed-forward's inner values. The
products that end a mixer or a feed-forward then give one term of a sum over the ranks.
"""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

from kvlens.errors import ConfigError
from kvlens.model import mxfp4
from kvlens.model.spec import (
    AttentionSpec,
    DenseSpec,
    ExpertsSpec,
    LatentSpec,
    LayerSpec,
    LinearSpec,
    MambaSpec,
    ModelSpec,
    Shard,
    Stored,
)


class Cut(NamedTuple):
    """What a rank keeps of one dimension of a stored weight."""

    dim: int
    whole: int
    runs: list[range]


@dataclass(frozen=True)
class TermSpec(LinearSpec):
    """A product over some of the inputs. Only rank 0's has the bias."""

    joins_experts: bool = False  # a shared expert's, which is summed with the routed ones' term


@dataclass(frozen=True)
class VocabularySpec(LinearSpec):
    """Of which each rank keeps a run of tokens."""


@dataclass(frozen=True, kw_only=True)
class SpreadMambaSpec(MambaSpec):
    """Some of the heads of one group."""

    group_ranks: range


class Sharder:
    """`spec` is the rank's part. `cuts` has the weights that it does not keep whole, by name."""

    def __init__(self, whole: ModelSpec, rank: int, ranks: int, context_ranks: int) -> None:
        self._rank, self._ranks, self._context_ranks = rank, ranks, context_ranks
        self.cuts: defaultdict[str, list[Cut]] = defaultdict(list)
        self.spec = replace(
            whole,
            layers=tuple(map(self._layer, whole.layers)),
            embedding=VocabularySpec(**vars(whole.embedding)),
            head=whole.head and VocabularySpec(**vars(whole.head)),
        )

    def _layer(self, layer: LayerSpec) -> LayerSpec:
        mixer, feed = layer.mixer, layer.feed_forward
        return replace(
            layer,
            mixer=self._mamba(mixer) if isinstance(mixer, MambaSpec) else self._attention(mixer),
            feed_forward=self._dense(feed) if isinstance(feed, DenseSpec) else self._experts(feed),
        )

    def _attention(self, spec: AttentionSpec) -> AttentionSpec:
        """Ranks that share a context all attend for each other's heads."""
        own = self._heads(spec.heads, "attention heads")
        kv = self._shared_heads(spec.kv_heads, "KV heads")
        if (copies := max(self._ranks // spec.kv_heads, 1)) % self._context_ranks:
            raise ConfigError(
                f"--decode-context-parallel-size {self._context_ranks} must divide the number of "
                f"ranks that would hold the same KV head. With {spec.kv_heads} KV heads and "
                f"--tensor-parallel-size {self._ranks}, that is {copies}."
            )
        group, place = divmod(self._rank, self._context_ranks)
        asked = _share(spec.heads, group, self._ranks // self._context_ranks)
        if spec.sinks:
            self._cut(spec.sinks, 0, spec.heads, [asked])
        part = replace(
            spec,
            heads=len(asked),
            kv_heads=len(kv),
            out=self._term(spec.out, _times(own, spec.out.inputs // spec.heads)),
            shard=Shard(place, self._context_ranks),
        )
        if spec.latent:
            return replace(part, latent=self._latent(spec.latent, spec.heads, asked, own))
        queries = _times(asked, spec.head_dim), spec.heads * spec.head_dim
        keys = _times(kv, spec.head_dim), spec.kv_heads * spec.head_dim
        return replace(part, qkv=self._outputs(spec.qkv, _end_to_end(queries, keys, keys)))

    def _latent(self, spec: LatentSpec, heads: int, asked: range, own: range) -> LatentSpec:
        def by_head(product: LinearSpec, kept: range) -> LinearSpec:
            return self._outputs(product, [_times(kept, product.outputs // heads)])

        query, keys = by_head(spec.query, asked), by_head(spec.keys, asked)
        return replace(spec, query=query, keys=keys, values=by_head(spec.values, own))

    def _mamba(self, spec: MambaSpec) -> MambaSpec:
        heads = self._heads(spec.heads, "Mamba heads")
        groups = self._shared_heads(spec.groups, "Mamba groups")
        inner, name = _times(heads, spec.head_dim), spec.name
        x = inner, spec.inner
        b_or_c = _times(groups, spec.state_size), spec.groups * spec.state_size
        for weight in ("conv1d.weight", "conv1d.bias"):
            self._cut(f"{name}.{weight}", 0, spec.channels, _end_to_end(x, b_or_c, b_or_c))
        for weight in ("dt_bias", "A_log", "D"):
            self._cut(f"{name}.{weight}", 0, spec.heads, [heads])
        self._cut(f"{name}.norm.weight", 0, spec.inner, [_times(groups, spec.inner // spec.groups)])
        projected = _end_to_end(x, x, b_or_c, b_or_c, (heads, spec.heads))
        part = replace(
            spec,
            heads=len(heads),
            groups=len(groups),
            project=self._outputs(spec.project, projected),
            out=self._term(spec.out, inner),
        )
        if spec.groups >= self._ranks:
            return part
        return SpreadMambaSpec(**vars(part), group_ranks=_times(groups, self._ranks // spec.groups))

    def _dense(self, spec: DenseSpec, joins_experts: bool = False) -> DenseSpec:
        own = self._inner(spec.down.inputs)
        up = self._outputs(spec.up, _end_to_end(*[(own, spec.down.inputs)] * (1 + spec.gated)))
        down = replace(self._term(spec.down, own), joins_experts=joins_experts)
        return replace(spec, up=up, down=down)

    def _experts(self, spec: ExpertsSpec) -> ExpertsSpec:
        """Each rank has a part of every expert, so all have the same work whatever is chosen."""
        inner = spec.down.inputs
        if spec.stored is Stored.INTERLEAVED:
            up, down = self._interleaved(spec.up, spec.down)
        else:
            own, count = self._inner(inner), spec.count if spec.stored is Stored.APART else 1
            up = self._outputs(spec.up, _end_to_end((own, inner), (own, inner)), count)
            down = self._term(spec.down, own, count)
        shared = spec.shared and self._dense(spec.shared, joins_experts=True)
        return replace(spec, up=up, down=down, shared=shared)

    def _interleaved(self, up: LinearSpec, down: LinearSpec) -> tuple[LinearSpec, LinearSpec]:
        (up_name,), (down_name,) = up.parts, down.parts
        inner, block = down.inputs, 1 if down.inputs % mxfp4.BLOCK else mxfp4.BLOCK
        blocks = self._inner(inner // block)
        own = _times(blocks, block)
        for suffix, dim in (("", 2), ("_bias", 1), ("_blocks", 1), ("_scales", 1)):
            self._cut(up_name + suffix, dim, 2 * inner, [_times(own, 2)])
        self._cut(down_name, 1, inner, [own])
        for suffix in ("_blocks", "_scales"):
            self._cut(down_name + suffix, 2, inner // block, [blocks])
        return replace(up, parts={up_name: 2 * len(own)}), self._term(down, own, experts=0)

    def _outputs(self, spec: LinearSpec, runs: list[range], experts: int = 1) -> LinearSpec:
        """`runs` count the outputs of all its parts, side by side."""
        parts, first = {}, 0
        for module, outputs in spec.parts.items():
            own = [_moved(run, -first) for run in runs if first <= run.start < first + outputs]
            parts[module], first = sum(map(len, own)), first + outputs
            for name in (module.format(expert=expert) for expert in range(experts)):
                self._cut(f"{name}.weight", -1 if spec.transposed else -2, outputs, own)
                self._cut(f"{name}.bias", 0, outputs, own)
        return replace(spec, parts=parts)

    def _term(self, spec: LinearSpec, run: range, experts: int = 1) -> TermSpec:
        (module,) = spec.parts
        for name in (module.format(expert=expert) for expert in range(experts)):
            self._cut(f"{name}.weight", -2 if spec.transposed else -1, spec.inputs, [run])
        return TermSpec(**vars(replace(spec, inputs=len(run), bias=spec.bias and not self._rank)))

    def _cut(self, name: str, dim: int, whole: int, runs: list[range]) -> None:
        self.cuts[name].append(Cut(dim, whole, runs))

    def _heads(self, count: int, what: str) -> range:
        if count % self._ranks:
            raise ConfigError(
                f"--tensor-parallel-size {self._ranks} must divide the model's {count} {what}."
            )
        return _share(count, self._rank, self._ranks)

    def _shared_heads(self, count: int, what: str) -> range:
        """Those that the rank's own heads read. Where ranks outnumber them, they are copied."""
        if count % self._ranks and self._ranks % count:
            raise ConfigError(
                f"--tensor-parallel-size {self._ranks} must divide the model's {count} {what}, "
                "or be a multiple of that."
            )
        own = _share(count, self._rank, self._ranks)
        return range(own.start, max(own.stop, own.start + 1))

    def _inner(self, count: int) -> range:
        if count < self._ranks:
            raise ConfigError(
                f"--tensor-parallel-size {self._ranks} is too many for the model's feed-forwards, "
                f"which can be cut in {count} at most."
            )
        return _share(count, self._rank, self._ranks)


def _share(count: int, index: int, shares: int) -> range:
    return range(count * index // shares, count * (index + 1) // shares)


def _times(run: range, size: int) -> range:
    return range(run.start * size, run.stop * size)


def _moved(run: range, by: int) -> range:
    return range(run.start + by, run.stop + by)


def _end_to_end(*sections: tuple[range, int]) -> list[range]:
    """Where the runs are, if sections of these sizes follow one another."""
    runs, first = [], 0
    for run, size in sections:
        runs.append(_moved(run, first))
        first += size
    return runs
