"""The `kvlens cache` commands: which route each calls, and which view shows the answer."""

import sys
from typing import Any

import click
from click.core import ParameterSource

from kvlens.app.client import options, pool_views, routes, traffic_views
from kvlens.app.client.fleet import Server
from kvlens.app.client.options import Result, block_hash, client
from kvlens.app.client.prompts import request_body
from kvlens.app.client.terminal import Failure, count, quoted, visible

COUNT = click.IntRange(min=0)


@click.group()
def cache() -> None:
    """Look into the cache of a running server, or of several replicas."""


@cache.command()
@client
def stats(server: Server) -> Result:
    """The hit rate, and what the pool holds."""
    return server.call(routes.STATS), pool_views.stats


@cache.command()
@client
@click.argument("hash", type=block_hash, required=False)
@click.option("--sort", type=click.Choice(["created", "last_used", "hits", "depth"]))
@click.option("--order", type=click.Choice(["asc", "desc"]), help="desc for hits and last_used.")
@click.option("--state", type=click.Choice(["cached", "in_use", "pinned"]))
@click.option("--partial/--full", default=None, help="Only blocks with room left, or without.")
@click.option("--min-hits", type=COUNT, metavar="N")
@click.option("--min-depth", type=COUNT, metavar="N")
@click.option("--max-depth", type=COUNT, metavar="N", help="0 gives first blocks.")
@click.option("--parent", type=block_hash, metavar="HASH", help="Only its children.")
@click.option("--after", type=block_hash, metavar="HASH", help="The last one of the page before.")
@options.limit
def blocks(server: Server, hash: str | None, **query: Any) -> Result:
    """List your blocks, or show the one with HASH."""
    if hash is not None:
        _refuse_beside("HASH", *query)
        return server.call(routes.BLOCK, server.whole_hash(hash)), pool_views.block
    query |= {name: server.whole_hash(query[name]) for name in ("parent", "after") if query[name]}
    return server.page(routes.BLOCKS, **query), pool_views.blocks


@cache.command()
@client
@options.prompt
def lookup(server: Server, **source: str | None) -> Result:
    """Say how much of a prompt would hit, and why. Changes nothing."""
    body = request_body(server.salt, **source)
    return server.call(routes.LOOKUP, body=body), traffic_views.lookup


@cache.command()
@client
@click.argument("id", required=False)
@click.option("--reason", help="A miss's reason, such as evicted or diverged; or hit.")
@click.option("--cause", help="A kind of divergence, such as changed_value.")
@click.option("--prompt-cache-key", metavar="LABEL", help="Only requests that gave this one.")
@options.since
@click.option("--until", type=options.moment, metavar="TIME", help="Like --since.")
@click.option("--after", metavar="ID", help="The last one of the page before.")
@options.limit
def requests(server: Server, id: str | None, **query: Any) -> Result:
    """List your recent requests, or show one.

    ID is a response's id, or an X-Request-Id.
    """
    if id is not None:
        _refuse_beside("ID", *query)
        return server.call(routes.REQUEST, id), traffic_views.request
    return server.page(routes.REQUESTS, **query), traffic_views.requests


@cache.command()
@client
@options.since
def misses(server: Server, since: float | None) -> Result:
    """Rank the causes of your misses, each with its remedy."""
    return server.call(routes.MISSES, query={"since": since}), traffic_views.misses


@cache.command()
@client
def capacity(server: Server) -> Result:
    """The hit rate at other sizes of cache. For an admin."""
    return server.call(routes.CAPACITY), pool_views.capacity


@cache.command()
@client
@options.prompt
@click.option("--ttl", type=options.seconds, metavar="DURATION", help="Such as 10m; 1h if unset.")
@click.option("--list", "listing", is_flag=True, help="List your pins.")
@click.option("--delete", type=options.pin_id, metavar="ID", help="End a pin.")
def pin(
    server: Server, ttl: float | None, listing: bool, delete: str | None, **source: str | None
) -> Result:
    """Keep a prompt in the cache; or list or end pins.

    Chat requests hit only what was pinned as messages, so use --role or --body for them.
    """
    if listing:
        _refuse_beside("--list", "ttl", "delete", *source)
        return server.call(routes.PINS), pool_views.pins
    if delete is not None:
        _refuse_beside("--delete", "ttl", *source)
        return server.call(routes.UNPIN, delete), pool_views.unpinned
    body = request_body(server.salt, **source) | ({} if ttl is None else {"ttl_seconds": ttl})
    return server.call(routes.PIN, body=body), pool_views.pinned


@cache.command()
@client
@click.argument("hash", type=block_hash, required=False)
@click.option("--mine", is_flag=True, help="All your blocks with no salt, or with --salt.")
@click.option("--all", "everything", is_flag=True, help="Every tenant's and salt's. For an admin.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask first.")
def clear(server: Server, hash: str | None, mine: bool, everything: bool, yes: bool) -> Result:
    """Forget a block and all under it, or more. Asks first.

    Their pins end too. Running requests are unharmed.
    """
    if (hash is not None) + mine + everything != 1:
        raise click.UsageError("Give one of HASH, --mine and --all.")
    if everything:
        _refuse_beside("--all", "salt")
    # Before anything is deleted, this proves it kvlens: vLLM has /reset_prefix_cache too.
    own, name = server.call(routes.STATS)["own"], ""
    if hash is not None:
        route, name = routes.CLEAR_BLOCK, server.whole_hash(hash)
        what = f"the block {quoted(server.call(routes.BLOCK, name)['text'])} and all under it"
    elif mine:
        route, what = routes.CLEAR_MINE, f"your {count(own['blocks'], 'block')}"
    else:
        route, what = routes.CLEAR_ALL, "every tenant's blocks and pins"
    if not yes:
        if not sys.stdin.isatty():
            raise Failure(f"This would forget {what} at {server.url}. Give --yes to go ahead.")
        click.confirm(visible(f"Forget {what} at {server.url}?"), abort=True, err=True)
    return server.call(route, name), pool_views.cleared


def _refuse_beside(given: str, *names: str) -> None:
    """An option that would be ignored is a mistake."""
    context = click.get_current_context()
    for option in context.command.params:
        name = str(option.name)
        if name in names and context.get_parameter_source(name) is ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{option.get_error_hint(context)} does not go with {given}.")
