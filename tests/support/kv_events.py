"""A subscriber's picture of a cache. It checks each event against what came before."""

from hashlib import sha256

import cbor2

STORED = {"block_hashes", "parent_block_hash", "token_ids", "block_size", "lora_id", "lora_name"}


def short(digest):
    return int.from_bytes(digest, "big") % 2**64


class Mirror:
    def __init__(self, **place):
        self.blocks, self.kinds = {}, set()  # by short hash: (whole hash, parent's short hash)
        self._place = {"medium": "GPU", **place}

    def apply(self, event):
        self.kinds.add(kind := event["type"])
        if kind == "AllBlocksCleared":
            assert event.keys() == {"type"}
            self.blocks.clear()
            return
        fields = STORED if kind == "BlockStored" else {"block_hashes"}
        assert {name: event[name] for name in event.keys() - fields - {"type"}} == self._place
        assert fields <= event.keys() and event["block_hashes"]
        (self._store if kind == "BlockStored" else self._remove)(event)

    def _store(self, event):
        """Computes the hashes afresh, by the documented recipe."""
        parent, size, tokens = event["parent_block_hash"], event["block_size"], event["token_ids"]
        assert len(tokens) == size * len(event["block_hashes"])
        for index, given in enumerate(event["block_hashes"]):
            before = _digest("vllm-none-hash") if parent is None else self.blocks[parent][0]
            digest = _digest((before, tokens[index * size : (index + 1) * size], None))
            assert given == short(digest) and given not in self.blocks
            self.blocks[given], parent = (digest, parent), given

    def _remove(self, event):
        for given in event["block_hashes"]:
            del self.blocks[given]
            assert given not in {parent for _, parent in self.blocks.values()}

    @property
    def hashes(self):
        return {digest.hex() for digest, _ in self.blocks.values()}


def _digest(value):
    return sha256(cbor2.dumps(value, canonical=True)).digest()
