"""A miss's cause and remedy, in words. None quotes a prompt."""

from collections.abc import Sequence
from dataclasses import replace

from kvlens.app.conversation import Message
from kvlens.cache.misses import Miss

ADVICE = {
    "disabled": "Prefix caching is off. Start the server without {flag}.",
    "partial_block": "Only whole blocks are reused. Without {flag}, {tokens} more would hit.",
    "layer_not_cached": "A layer that was asked for is not cached, so {tokens} were computed "
    "again. Add it to {flag}.",
    "no_checkpoint": "The tokens match, but the {group} group has no checkpoint there, so {tokens} "
    "were computed again. One is saved where prompts part, until it is evicted; to have it "
    "sooner, and keep it, pin the prefix.",
    "cleared": "The next {tokens} were cached, and were deleted {ago} earlier.",
    "evicted": "The next {tokens} were cached, and were evicted {ago} earlier. "
    "Give the cache more memory, or pin this prefix.",
    "not_loaded": "The next {tokens} were in the {tier} tier, and were computed because it was too "
    "slow, or failed. Its status in /v1/cache says which.",
    "new": "Nothing like the rest of this prompt was seen before.",
    "changed_value": "{Part} has a value that changes, at token {position}. "
    "Moving it to the end would save {tokens} a request.",
    "reordered": "{Part} has known parts in another order, from token {position}. "
    "Keeping tools and documents in one order would save {tokens} a request.",
    "inserted": "{Part} has new text at token {position}, ahead of known text. "
    "Adding it at the end would save {tokens} a request.",
    "removed": "{Part} lacks, at token {position}, text that a known prompt has. Keeping it "
    "would save {tokens} a request; if you trim history, trim it seldom and in large steps.",
    "replaced": "{Part} has text that varies, at token {position}, ahead of text that does not. "
    "Putting the fixed text first would save {tokens} a request.",
    "template": "The chat template writes {part} differently than before, at token {position}. "
    "A --chat-template that never rewrites earlier text would save {tokens} a request.",
    "retokenized": "{Part} has the same text as before in other tokens, at token {position}, as a "
    "reply can when it is sent back. Sending token ids would save {tokens} a request.",
    "edited_reply": "{Part} differs from the reply as it was generated, at token {position}. "
    "Sending replies back unchanged would save {tokens} a request.",
}
PARTS = {"system": "the system prompt", "developer": "the system prompt"}


def advised(miss: Miss, messages: Sequence[Message], in_tools: bool) -> Miss:
    part = "the list of tools" if in_tools else "the prompt"
    if miss.message_index is not None:
        role = messages[miss.message_index].role
        part = PARTS.get(role, f"the {role}'s message {miss.message_index}")
    count = miss.recoverable_tokens
    advice = ADVICE["not_loaded" if miss.tier else miss.cause or miss.reason].format(
        part=part,
        Part=part.capitalize(),
        position=f"{miss.position:,}",
        tokens=f"{count:,} token{'s' * (count != 1)}",
        ago=f"{miss.seconds_ago or 0:,.0f} s",
        flag=miss.flag,
        group=miss.group,
        tier=miss.tier,
    )
    return replace(miss, advice=advice)
