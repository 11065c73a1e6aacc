"""Serves chat completions over HTTP on the controller's event loop. A request's API key selects its handler."""

import asyncio
import contextlib
import itertools
import json
import logging
import secrets
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from trainer.endpoint.chat import ApiError, ChatReply, ChatRequest

if TYPE_CHECKING:
    from aiohttp import web

MAX_REQUEST_BYTES = 32 * 2**20
BACKLOG = 4096
"""How many connections may wait to be accepted. The limit is high because all the clients of a batch connect at about
the same moment."""

Answer = Callable[[ChatRequest], Awaitable[ChatReply]]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Access:
    """The settings that an OpenAI client needs to call the endpoint."""

    base_url: str
    api_key: str
    model: str


class Endpoint:
    """A listening server. `open_endpoint` creates it."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._by_key: dict[str, tuple[Access, Answer]] = {}
        self._numbers = itertools.count()

    @contextlib.contextmanager
    def serving(self, model: str, answer: Answer) -> Iterator[Access]:
        """Yields a new base URL and API key. Requests with that key go to `answer` until the block ends."""
        key = f"baton-{secrets.token_urlsafe(24)}"
        access = Access(f"{self._address}/{next(self._numbers)}/v1", key, model)
        self._by_key[key] = access, answer
        try:
            yield access
        finally:
            del self._by_key[key]

    async def handle(self, request: "web.BaseRequest") -> "web.Response":
        from aiohttp import web

        try:
            content_type, body = await self._respond(request)
        except ApiError as error:
            return web.json_response(error.body, status=error.status)
        return web.Response(text=body, content_type=content_type)

    async def _respond(self, request: "web.BaseRequest") -> tuple[str, str]:
        """Returns the content type and the body of the response. The key is checked before the body is read."""
        key = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if key not in self._by_key:
            raise ApiError("The API key is wrong, or no longer in use.", code="invalid_api_key", status=401)
        access, answer = self._by_key[key]
        model, path = access.model, (self._address + request.path).removeprefix(access.base_url)
        if (request.method, path) == ("GET", "/models"):
            entry = {"id": model, "object": "model", "created": 0, "owned_by": "baton"}
            return "application/json", json.dumps({"object": "list", "data": [entry]})
        if (request.method, path) != ("POST", "/chat/completions"):
            message = f"This key's base URL has /chat/completions and /models, and no {request.method} {request.path}."
            raise ApiError(message, code="unknown_url", status=404)
        chat = ChatRequest.parse(await _read_body(request))
        if request.headers.get("x-stainless-retry-count", "0") != "0":
            chat = chat.model_copy(update={"is_retry": True})
        # The key may have been withdrawn while the body was being read.
        if key not in self._by_key:
            raise ApiError("The API key is no longer in use.", code="invalid_api_key", status=401)
        reply, reply_id = await answer(chat), f"chatcmpl-{next(self._numbers)}"
        if not chat.stream:
            return "application/json", json.dumps(reply.body(reply_id, model))
        chunks = reply.chunks(reply_id, model, bool((chat.stream_options or {}).get("include_usage")))
        return "text/event-stream", "".join(f"data: {text}\n\n" for text in (*map(json.dumps, chunks), "[DONE]"))


async def _read_body(request: "web.BaseRequest") -> bytes:
    body = bytearray()
    async for chunk in request.content.iter_any():
        body += chunk
        if len(body) > MAX_REQUEST_BYTES:
            raise ApiError(
                f"The request is over {MAX_REQUEST_BYTES // 2**20} MiB.", code="request_too_large", status=413
            )
    return bytes(body)


@contextlib.asynccontextmanager
async def open_endpoint(host: str = "127.0.0.1") -> AsyncIterator[Endpoint]:
    """Listens on a free port of one address. By default only this node's processes can connect."""
    from aiohttp import web

    with socket.create_server((host, 0), backlog=BACKLOG) as listener:
        endpoint = Endpoint(f"http://{host}:{listener.getsockname()[1]}")
        # With `handler_cancellation`, a client's disconnect cancels the request's handler. So an answer that never
        # reached an agent is not trained on.
        server = web.Server(endpoint.handle, access_log=None, logger=log, handler_cancellation=True)
        runner = web.ServerRunner(server, shutdown_timeout=0.1)
        await runner.setup()
        try:
            await web.SockSite(runner, listener, backlog=BACKLOG).start()
            yield endpoint
        finally:
            await runner.cleanup()


class Endpoints:
    """Holds one endpoint for each host address. An endpoint is opened on first use, so no unused port is open."""

    def __init__(self) -> None:
        self._stack, self._opening = contextlib.AsyncExitStack(), asyncio.Lock()
        self._by_host: dict[str, Endpoint] = {}

    async def at(self, host: str) -> Endpoint:
        async with self._opening:
            if host not in self._by_host:
                self._by_host[host] = await self._stack.enter_async_context(open_endpoint(host))
        return self._by_host[host]

    async def aclose(self) -> None:
        await self._stack.aclose()
