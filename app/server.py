"""Puts the HTTP application together."""

import asyncio
import gc
import logging
import socket
from contextlib import nullcontext
from pathlib import Path

import uvicorn
from fastapi import FastAPI
from starlette.types import ASGIApp

import kvlens
from kvlens.app import access_log
from kvlens.app.chat_template import ChatTemplate
from kvlens.app.engine_client import EngineClient
from kvlens.app.errors import ErrorResponse, handle_errors
from kvlens.app.generation_config import log_unused_sampling
from kvlens.app.insight.feed import Feed
from kvlens.app.insight.traffic import Traffic
from kvlens.app.kv_events import open_publisher
from kvlens.app.metrics import Metrics
from kvlens.app.middleware import Access, Connection, RequestIds
from kvlens.app.pins import Pins
from kvlens.app.prompts import Prompter
from kvlens.app.routes import (
    blocks,
    cache,
    chat,
    completions,
    embeddings,
    hidden_states,
    pins,
    responses,
    routing,
    status,
    tokens,
    traffic,
)
from kvlens.app.routes.dashboard import add_dashboard
from kvlens.app.service import Service
from kvlens.app.settings import Settings
from kvlens.app.tickets import flush_tiers
from kvlens.app.vocabulary import Vocabulary
from kvlens.engine.config import EngineConfig

log = logging.getLogger(__name__)

DRAIN_SECONDS, LAST_WORD_SECONDS = 10, 2


class Server(uvicorn.Server):
    def __init__(self, app: ASGIApp, service: Service) -> None:
        config = uvicorn.Config(
            app,
            log_config=None,
            lifespan="off",
            ws="none",
            server_header=False,
            timeout_graceful_shutdown=DRAIN_SECONDS + 5,
        )
        super().__init__(config)
        self._service = service
        logging.getLogger("uvicorn.access").addFilter(access_log.tidy)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # Requests that outlast the wait get an error; uvicorn would only cut them off.
        loop = asyncio.get_running_loop()
        loop.call_later(DRAIN_SECONDS, self._service.engine.stop)
        loop.call_later(DRAIN_SECONDS + LAST_WORD_SECONDS, self._hang_up)
        self._service.feed.close()
        await super().shutdown(sockets)
        await flush_tiers(self._service.engine)

    def _hang_up(self) -> None:
        """On clients that neither finish sending nor read their answer."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def create_app(service: Service, settings: Settings) -> ASGIApp:
    app = FastAPI(
        title="kvlens",
        version=kvlens.__version__,
        redoc_url=None,
        responses={"4XX": {"model": ErrorResponse, "description": "Refused"}},  # never a 422
    )
    app.state.service = service
    handle_errors(app)
    inference = completions, chat, responses, embeddings, hidden_states
    for routes in (*inference, cache, blocks, traffic, pins, tokens, status, routing):
        app.include_router(routes.router)
    add_dashboard(app)
    return RequestIds(Access(Connection(app), settings))


async def serve(
    name: str, settings: Settings, config: EngineConfig, engine: EngineClient, port: socket.socket
) -> bool:
    """Serve until a signal comes. False if it was the engine that stopped."""
    publisher = open_publisher(config.kv_events_config)
    vocabulary = Vocabulary(Path(config.model_folder))
    log_unused_sampling(Path(config.model_folder))
    template = ChatTemplate(vocabulary, settings.chat_template)
    await engine.connect(vocabulary.json, settings.stall_timeout)
    prompter = Prompter(vocabulary, template, engine.info)
    seen = Traffic(vocabulary, config, engine.info)
    metrics = Metrics(engine, seen.ledger.server, name, config)
    pinned = Pins(engine, config.block_size, settings.pin_quota)
    service = Service(
        name, config, engine, vocabulary, prompter, seen, metrics, pinned, Feed(engine), publisher
    )
    server = Server(create_app(service, settings), service)
    gc.freeze()
    # Or the objects of one large answer would set off a collection of the whole history.
    gc.set_threshold(30_000)
    gc.enable()
    host, number = port.getsockname()[:2]
    try:
        port.listen(server.config.backlog)
    except OSError as error:  # another server took it while this one was loading
        raise settings.unusable(error) from None
    listening = asyncio.create_task(engine.listen())
    listening.add_done_callback(lambda _: setattr(server, "should_exit", True))
    log.info("Serving %s at http://%s:%d", name, f"[{host}]" if ":" in host else host, number)
    async with publisher.following(engine) if publisher else nullcontext():
        await server.serve([port])
    return engine.alive
