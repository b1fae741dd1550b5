"""The prefix cache: what a sequence may reuse, which pages it may write, and what it leaves.

A sequence goes `acquire`, then `reserve` and `advance` for each step, then `release`.
"""

from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

from kvlens.cache.geometry import Geometry
from kvlens.cache.groups import lengths_up_to, longest
from kvlens.cache.hashing import NO_PARENT, Namespace, block_hash
from kvlens.cache.holds import Places, new_hold
from kvlens.cache.lease import Lease
from kvlens.cache.policies import Eviction
from kvlens.cache.shelf import Copy
from kvlens.cache.store import Store
from kvlens.cache.tree import Block, Frames, Tokens


class Reuse(Enum):
    NONE = "none"
    WHOLE_BLOCKS = "whole blocks"
    TOKENS = "tokens"


class Match(NamedTuple):
    path: list[Block]
    served: int  # tokens whose entries exist in every token group
    resumable: int  # tokens after which every group can go on; at most `served`
    goes_on: bool = True  # if not, it is served whole, and needs no checkpoint


class Transition(NamedTuple):
    """What one step reads and writes in a recurrent group."""

    source: Frames | None  # None at the start of the sequence
    targets: dict[int, Frames]  # by length


class PrefixCache(Store):
    def __init__(
        self, geometry: Geometry, reuse: Reuse = Reuse.TOKENS, eviction: Eviction = "adaptive"
    ) -> None:
        super().__init__(geometry, eviction)
        self.reuse, self.block_size = reuse, geometry.block_size
        self.leases: set[Lease] = set()
        self.pins: dict[str, Lease] = {}  # oldest first
        self.copied_blocks = 0

    def match(
        self,
        namespace: Namespace,
        tokens: Sequence[int],
        limit: int | None = None,
        goes_on: bool = True,
    ) -> Match:
        """What `acquire` would reuse, resuming after at most `limit` tokens. Changes nothing."""
        path, served = self.tree.longest_prefix(namespace, tokens)
        if self.reuse is not Reuse.TOKENS:
            del path[served // self.block_size :]
            served = len(path) * self.block_size
        if served == len(tokens) and limit is None and not goes_on:
            return Match(path, served, served, goes_on=False)
        bound = served if limit is None else min(served, limit)
        return Match(path, served, self._resumable(path, tokens, bound))

    def acquire(
        self,
        namespace: Namespace,
        tokens: Sequence[int],
        publishes: bool = True,
        match: Match | None = None,
    ) -> Lease | None:
        """Hold the longest match and room for the rest; or change nothing, if that cannot fit."""
        path, served, resumable, _ = match = match or self.match(namespace, tokens)
        kept = path if served == len(tokens) else path[: served // self.block_size]
        needed = self.geometry.blocks_for(len(tokens)) - sum(block.ref_count > 0 for block in kept)
        if not self._fits(needed, self.geometry.working_frames(len(tokens))):
            return None
        lease = self._lease(namespace, tokens, match, publishes and self.reuse is not Reuse.NONE)
        if path:
            self._columns.use(lease.pages, hit=True)
            self.events.note("hit", namespace, path, resumable)
        reserved = self._reserve(lease, len(tokens), batch=1)
        assert reserved
        return lease

    def reserve(self, lease: Lease, length: int) -> bool:
        """Make positions up to `length` writable, if they fit; in windows, the next step's."""
        return self._reserve(lease, length, self._reply_batch)

    def _reserve(self, lease: Lease, length: int, batch: int) -> bool:
        copying = lease.borrowed and length > lease.served
        missing = max(self.geometry.blocks_for(length) - len(lease.blocks), 0) + copying
        holds = lease.holds if length > lease.computed else ()
        if not (missing or holds):
            return True
        for states in lease.states if lease.holds else ():
            states.recycle(lease.computed)
        reach = min(length, lease.computed + self.geometry.lead_tokens)
        frames = sum(hold.missing_frames(reach) for hold in holds) if holds else 0
        source = lease.blocks[-1] if copying else None
        if not self._fits(missing - bool(source and source.ref_count == 1), frames):
            return False
        if source:
            # Let go first, so that a full pool can give the source's own room to its copy.
            old = self.pool.block_frames[source.page].copy()
            self._let_go(lease, [source])
            del lease.blocks[-1], lease.pages[-1]
            self._hold_new(lease, 1)
            new = self.pool.block_frames[target := lease.pages[-1]].copy()
            self.shelf.copies.append(Copy(old, new, (source.page, target)))
            self.copied_blocks += 1
            lease.borrowed = False
        if missing > copying:
            self._hold_new(lease, missing - copying, batch)
        if frames:
            self._make_room(0, frames)
        for hold in holds:
            hold.grow(reach)
        return True

    def take_copies(self) -> list[Copy]:
        copies, self.shelf.copies = self.shelf.copies, []
        return copies

    def transitions(self, lease: Lease, start: int, lengths: Sequence[int]) -> list[Transition]:
        """For a reserved step, in each recurrent group: pages for the states after `lengths`
        tokens, which differ. The first always gets one, and the others do while there is room."""
        transitions, margin = [], self.geometry.working_frames(lengths[0])  # for the next step
        for hold in lease.states:
            targets = {lengths[0]: hold.target(lengths[0])}
            for length in lengths[1:]:
                if self._fits(1, hold.group.frames + margin):
                    self._make_room(0, hold.group.frames)
                    targets[length] = hold.target(length)
            transitions.append(Transition(hold.source(start), targets))
        return transitions

    def checkpoints(self, lease: Lease, start: int, end: int) -> list[int]:
        """The lengths past `start` and up to `end` that get one, those at intervals last."""
        if not (lease.holds and lease.publishes):
            return []
        interval = self.geometry.interval_tokens
        routine = range((start // interval + 1) * interval, end + 1, interval)
        return [*sorted(mark for mark in lease.marks if start < mark <= end), *routine]

    def mark(self, lease: Lease, length: int) -> None:
        """Ask for a checkpoint, as a later prompt is likely to resume there."""
        if self.reuse is not Reuse.TOKENS:
            length -= length % self.block_size
        if lease.holds and lease.publishes and length > lease.computed:
            lease.marks.add(length)

    def advance(
        self, lease: Lease, tokens: Sequence[int], length: int, drafted: bool = False
    ) -> None:
        """Note that `length` tokens are computed. Publish the blocks and checkpoints reached.

        If drafts ran past them, `computed` is the last of these tokens to have a state.
        """
        start, lease.computed, lease.served = lease.computed, length, max(lease.served, length)
        while lease.publishes and lease.settled < lease.served // self.block_size:
            lease.settled += self._publish(lease, tokens)
        if not lease.holds:
            return
        for checkpoint in self.checkpoints(lease, start, length):
            self._save(lease, tokens, checkpoint)
            lease.marks.discard(checkpoint)
        if drafted:
            while not all(states.can_resume(lease.computed) for states in lease.states):
                lease.computed -= 1
            for states in lease.states:
                states.drop(lambda after: after > lease.computed)
        for hold in lease.holds:
            hold.advance(lease.computed, length)

    def settled_block(self, lease: Lease) -> Block | None:
        """The last of its settled blocks, or the root if it has none."""
        if lease.settled:
            return lease.blocks[lease.settled - 1]
        return self.tree.roots.get(lease.namespace)

    def continuation(self, lease: Lease, tokens: Sequence[int]) -> tuple[Block | None, int]:
        """The cached block that goes furthest along `tokens` past the settled ones, and how far."""
        parent, start = self.settled_block(lease), lease.settled * self.block_size
        if parent is None or self.reuse is not Reuse.TOKENS:
            return None, 0
        block, shared = parent.closest_child(tuple(tokens[start : start + self.block_size]))
        return block, start + shared

    def follow(self, lease: Lease, tokens: Sequence[int], length: int) -> None:
        """Serve more of `length` tokens, if they are cached. No step may be in flight."""
        while lease.served < length:
            block, served = self.continuation(lease, tokens)
            if block is None or served <= lease.served:
                return
            index, unsettled = lease.settled, lease.blocks[lease.settled :]
            del lease.blocks[index:], lease.pages[index:]
            self._hold(lease, index, [block])
            self._let_go(lease, reversed(unsettled))
            self._serve(lease, min(served, length))
            lease.computed = lease.computed if lease.holds else lease.served

    def resume(self, lease: Lease, tokens: Sequence[int]) -> None:
        """After `follow`: move `computed` up to the last checkpoint among the served tokens."""
        path = lease.blocks[: self.geometry.blocks_for(lease.served)]
        if (length := self._resumable(path, tokens, lease.served)) > lease.computed:
            self._resume_at(lease, tokens, length)

    def drop_holds(self, lease: Lease) -> None:
        """So that `advance` can take blocks that come from a lower tier, with no checkpoint."""
        for hold in lease.holds:
            hold.release()
        lease.holds = ()

    def hold_blank(self, lease: Lease, length: int) -> bool:
        """After `drop_holds`: new pages for a checkpoint, if they fit. Fill them, and `advance`."""
        self._hold_nothing(lease)
        frames = sum(hold.blank_pages(length) * hold.group.frames for hold in lease.holds)
        if not self._fits(0, frames):
            return False
        self._make_room(0, frames)
        for hold in lease.holds:
            hold.blank(length)
        return True

    def hold_resident(self, lease: Lease, tokens: Sequence[int], bound: int) -> None:
        """If no checkpoint came after all: go back to the last one here, up to `bound`."""
        self._hold_nothing(lease)
        path = lease.blocks[: self.geometry.blocks_for(lease.served)]
        self._resume_at(lease, tokens, self._resumable(path, tokens, min(bound, lease.served)))

    def publish_tail(self, lease: Lease, tokens: Sequence[int]) -> None:
        """Publish the last, partial block. Its owner may go on writing past those tokens."""
        own_tail = lease.served % self.block_size and not lease.borrowed
        if own_tail and lease.publishes and self.reuse is Reuse.TOKENS:
            self._publish(lease, tokens)
        elif own_tail and lease.publishes:
            parent = lease.blocks[lease.settled - 1].hash if lease.settled else NO_PARENT
            tail = tokens[lease.settled * self.block_size : lease.served]
            self.history.note([block_hash(lease.namespace, parent, tail)], "partial_block")

    def release(self, lease: Lease, tokens: Sequence[int], generated: int | None = None) -> None:
        """`generated` is the length of the reply, if `tokens` leaves it out."""
        self.publish_tail(lease, tokens)
        if lease.holds and lease.publishes and lease.computed:
            self._save(lease, tokens, lease.computed)
        self.leases.remove(lease)
        lease.released = True
        self._columns.use(lease.pages, hit=False)
        self.lru.end(lease, generated)
        for hold in lease.holds:
            hold.release()
        self._let_go(lease, reversed(lease.blocks))

    def pin(self, name: str, namespace: Namespace, tokens: Sequence[int]) -> None:
        """Hold as much of these tokens as is cached, until `unpin`."""
        self.unpin(name)
        match = self.match(namespace, tokens)
        if match.path:
            self.pins[name] = self._lease(namespace, tokens, match, publishes=False, pinned=True)

    def unpin(self, name: str) -> None:
        if name in self.pins:
            self.release(self.pins.pop(name), ())

    def clear(self, namespace: Namespace | None = None, top: Block | None = None) -> int:
        """Forget all blocks, or a namespace's, or `top` and those under it. Returns how many.

        Pins on them end. Running sequences keep the ones that they hold, and publish no more.
        """

        def affected(lease: Lease) -> bool:
            return top in lease.blocks if top else namespace in (None, lease.namespace)

        for name in [name for name, lease in self.pins.items() if affected(lease)]:
            self.unpin(name)
        for lease in filter(affected, self.leases):
            lease.publishes = False
        roots = [root for space, root in self.tree.roots.items() if namespace in (None, space)]
        count = 0
        for start in [top] if top else roots:
            blocks = start.subtree()[0 if top else 1 :]
            tokens = sum(len(block.tokens) for block in blocks)
            self.events.note("cleared", start.namespace, [top] if top else [], tokens)
            count, parent = count + len(blocks), start.parent
            self.history.note(hashes := [block.hash for block in blocks], "cleared")
            self.lru.forget(hashes)
            self._remove(blocks[::-1])
            if parent is not None:
                self.shelf.remove_orphans(parent)
        if namespace is None and top is None:
            self.lru.restart()
        return count

    def _resumable(self, path: list[Block], tokens: Sequence[int], bound: int) -> int:
        """The longest length, up to `bound`, in the intersection of every group's."""
        lengths = lengths_up_to(bound)
        for group in self.geometry.groups:
            lengths &= group.resumable(path, tokens, self.block_size)
        return longest(lengths)

    def _lease(
        self,
        namespace: Namespace,
        tokens: Sequence[int],
        match: Match,
        publishes: bool,
        pinned: bool = False,
    ) -> Lease:
        groups = self.geometry.checkpointed_groups if match.goes_on else ()
        holds = tuple(new_hold(group, self.shelf, self.block_size) for group in groups)
        lease = Lease(namespace, publishes, holds, pinned)
        self.leases.add(lease)
        self._hold(lease, 0, match.path)
        self._serve(lease, match.served)
        self.lru.begin(lease, len(tokens))
        self._resume_at(lease, tokens, match.resumable)
        return lease

    def _hold_nothing(self, lease: Lease) -> None:
        self.drop_holds(lease)
        groups, lease.computed = self.geometry.checkpointed_groups, 0
        lease.holds = tuple(new_hold(group, self.shelf, self.block_size) for group in groups)

    def _serve(self, lease: Lease, length: int) -> None:
        """The lease's blocks are cached ones, which hold this many of its tokens."""
        lease.served, lease.settled = length, length // self.block_size
        lease.borrowed = length % self.block_size > 0

    def _resume_at(self, lease: Lease, tokens: Sequence[int], length: int) -> None:
        lease.computed, lease.marks = length, {mark for mark in lease.marks if mark > length}
        for hold in lease.holds if length else ():
            hold.resume(self._places(lease, tokens, length), length)

    def _save(self, lease: Lease, tokens: Sequence[int], length: int) -> None:
        if self.reuse is not Reuse.TOKENS:
            length -= length % self.block_size
        if not (length and all(hold.can_resume(length) for hold in lease.holds)):
            return
        if length > lease.settled * self.block_size:
            self.publish_tail(lease, tokens)
            if self.continuation(lease, tokens)[1] < length:  # a borrowed block that has since gone
                return
        for hold in lease.holds:
            hold.save(self._places(lease, tokens, length), length)

    def _places(self, lease: Lease, tokens: Sequence[int], length: int) -> Places:
        def place(index: int) -> tuple[Block, Tokens]:
            start = index * self.block_size
            parent = lease.blocks[index - 1] if index else self.tree.roots[lease.namespace]
            return parent, tuple(tokens[start : min(start + self.block_size, length)])

        return place

    def _publish(self, lease: Lease, sequence: Sequence[int]) -> int:
        """Put the first unsettled block in the tree, unless its tokens are there already.

        Full blocks that follow a new one go in with it. Returns how many were dealt with.
        """
        index, block, size = lease.settled, lease.blocks[lease.settled], self.block_size
        start = index * size
        tokens: Tokens = tuple(sequence[start : min(start + size, lease.served)])
        if block.parent is not None:  # published before
            if block.tokens == tokens:
                return 1
            self.events.note("replaced", lease.namespace, [block])
            self.tree.detach([block], prune=False)
        parent = lease.blocks[index - 1] if index else self.tree.root(lease.namespace)
        rival, shared = parent.closest_child(tokens) if parent.children else (None, 0)
        if rival is not None and shared == len(tokens):
            self._move_pins(block, rival)
            if shared == size:  # equal tokens have equal bits, so either block will do
                self._hold(lease, index, [rival])
                self._let_go(lease, [block])
            return 1
        chain = lease.blocks[index : max(lease.served // size, index + 1)]
        self.tree.attach(parent, chain, sequence[start : start + len(chain) * len(tokens)])
        self.events.note("stored", lease.namespace, chain)
        if rival is not None and shared == len(rival.tokens):  # a shorter copy of this block
            self._columns.hits[block.page] += self._columns.hits[rival.page]
            self._move_pins(rival, block)
            self.events.note("replaced", lease.namespace, [rival])
            self._remove([rival])
            lease.replaced = rival.hash
        return len(chain)

    def _move_pins(self, block: Block, heir: Block) -> None:
        """A pin's last block is leaving the tree, and `heir` starts with its tokens."""
        for lease in self.pins.values() if block.pins else ():
            if lease.blocks[-1] is block:
                self._hold(lease, block.depth, [heir])
                self._let_go(lease, [block])
