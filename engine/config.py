"""How an engine is set up, and what it reports once it is."""

from dataclasses import dataclass, field
from typing import Literal

from kvlens.cache.policies import Eviction

SPECULATORS = ("auto", "off", "ngram")
MAX_DRAFT_TOKENS = 16


@dataclass(frozen=True)
class EngineConfig:
    model_folder: str
    device: Literal["auto", "cpu", "cuda"] = "auto"
    dtype: Literal["bfloat16", "float32"] = "bfloat16"
    quantization: Literal["int8"] | None = None
    load_format: Literal["auto", "safetensors", "dummy"] = "auto"
    max_model_len: int | None = None
    max_num_seqs: int = 256
    max_num_batched_tokens: int | None = None
    block_size: int = 16
    cache_memory: int | None = None  # bytes
    cache_tokens: int | None = None
    gpu_memory_utilization: float = 0.9
    hidden_cache_memory: int | None = None  # bytes
    enable_prefix_caching: bool = True
    partial_reuse: bool = True
    eviction: Eviction = "adaptive"
    host_cache_memory: int | None = None  # bytes
    disk_cache: str | None = None  # a folder
    disk_cache_size: int | None = None  # bytes
    remote_cache: str | None = field(default=None, repr=False)  # a URL, which may hold a password
    always_load: bool = False  # from a tier, even if computing would be quicker
    tensor_parallel_size: int = 1
    decode_context_parallel_size: int = 1
    kv_events_config: str | None = None  # JSON
    hidden_layers: tuple[int, ...] = ()
    speculator: str = "auto"  # one of SPECULATORS, or the folder of an EAGLE-3 head
    num_speculative_tokens: int | None = None  # in each draft; by default it adapts
    threads: int | None = None
    stream_interval_ms: int = 40


@dataclass(frozen=True)
class EngineInfo:
    dtype: str
    vocab_size: int
    width: int
    layers: int  # decoder layers; hidden states are numbered from 0 to this
    max_tokens: int  # of one sequence: the context length, or the pool if that is smaller
    total_blocks: int
    block_bytes: int
    checkpoint_blocks: int  # what saved windows and states take of the pool, at one length
    step_seconds: float  # a full step should take less, unless contexts are very long
    fingerprint: str  # changes whenever output bits can


def layer_number(layer: int, layers: int) -> int | None:
    """A hidden state's number, counted from the end if negative; None if there is no such one."""
    return layer % (layers + 1) if -layers - 1 <= layer <= layers else None
