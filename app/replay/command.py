"""`kvlens replay`."""

import click

from kvlens.cache.policies import POLICIES, Eviction


@click.command(short_help="Show a trace's hit rate at each size of cache, with no model.")
@click.argument("path", metavar="TRACE")
@click.option(
    "--cache-tokens",
    help="A size of cache. Repeat it for several; by default, a range that suits the trace.",
    type=click.IntRange(1, 10**15),
    multiple=True,
    metavar="N",
)
@click.option("--eviction", help="One policy; by default each.", type=click.Choice(POLICIES))
@click.option(
    "--block-size",
    help="The tokens that each of hash_ids stands for.",
    type=click.IntRange(min=1),
    default=512,
    show_default=True,
)
@click.option("--json", "as_json", help="Print JSON in place of the table and plot.", is_flag=True)
def replay(
    path: str,
    cache_tokens: tuple[int, ...],
    eviction: Eviction | None,
    block_size: int,
    as_json: bool,
) -> None:
    """Run TRACE through the cache, with no model, and show its hit rate at each size.

    TRACE is in Mooncake's format: a line of JSON for each request, with input_length, hash_ids and,
    if it is known, output_length. Give - for standard input.
    """
    if min(cache_tokens, default=block_size) < block_size:
        raise click.UsageError(f"--cache-tokens must be at least a block, {block_size:,} tokens.")
    from kvlens.app.replay.report import report  # it loads NumPy, so only for this command

    report(path, cache_tokens, eviction, block_size, as_json)
