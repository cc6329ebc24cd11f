"""The HTTP client behind `ling bench`, `ling chat` and `ling run`. It works with any OpenAI-compatible server."""

import argparse
import os
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import aiohttp
import orjson

DEFAULT_URL = "http://127.0.0.1:8000"
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=10)
_SILENCE = aiohttp.ClientTimeout(sock_connect=10, sock_read=600)  # for all but whole replies, which may take any time

Json = dict[str, Any]


class ServerError(RuntimeError):
    """A request failed. `error` is in OpenAI's shape; `status` is None if no HTTP status says so."""

    def __init__(self, error: Json, status: int | None = None) -> None:
        super().__init__(error.get("message") or str(error))
        self.error, self.status = error, status


def add_server_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", help=f"the server, with or without /v1 (default: {DEFAULT_URL})")
    parser.add_argument("--api-key", metavar="KEY", help="its key (default: LING_API_KEY)")


def _encode(body: Json) -> bytes:
    try:
        return orjson.dumps(body)
    except TypeError as error:
        raise ServerError({"message": f"The request cannot be sent: {error}."}) from None


def streamed(body: Json) -> bytes:
    """A body for `Client.events`, asking for running token counts: a chunk may hold several tokens."""
    return _encode(body | {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}})


class Client:
    def __init__(self, url: str | None, api_key: str | None, unix_socket: str | None = None) -> None:
        url = (url or DEFAULT_URL).strip()
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        key = api_key or os.environ.get("LING_API_KEY")
        self._session = aiohttp.ClientSession(
            connector=aiohttp.UnixConnector(unix_socket, limit=0) if unix_socket else aiohttp.TCPConnector(limit=0),
            headers={"content-type": "application/json"} | ({"authorization": f"Bearer {key.strip()}"} if key else {}),
        )

    async def __aenter__(self) -> "Client":
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._session.close()

    @asynccontextmanager
    async def _request(
        self, path: str, body: bytes | None = None, timeout: aiohttp.ClientTimeout = _SILENCE
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            method = "POST" if body else "GET"
            async with self._session.request(method, self.url + path, data=body, timeout=timeout) as response:
                if response.status != 200:
                    raise await _refusal(response)
                yield response
        except (aiohttp.ClientConnectorError, aiohttp.InvalidURL):
            message = f"No server answers at {self.url}. Start one with `ling serve`, or give its --url."
            raise ServerError({"message": message}) from None
        except aiohttp.ContentTypeError:
            raise ServerError({"message": f"{self.url} is not an OpenAI-compatible server."}) from None
        except aiohttp.ClientError as error:
            raise ServerError({"message": f"The connection to {self.url} broke: {error}"}) from None

    async def text(self, path: str) -> str:
        async with self._request(path) as response:
            return await response.text()

    async def model(self, name: str | None = None) -> Json:
        """The server's entry for the model of that name, or for its first if there is no name."""
        async with self._request("/v1/models") as response:
            models = (await response.json())["data"]
        for model in models:
            if name in (None, model["id"]):
                return model
        raise ServerError({"message": f"The server has {', '.join(model['id'] for model in models)}, not {name}."})

    async def post(self, path: str, body: Json) -> Json:
        async with self._request(path, _encode(body), _TIMEOUT) as response:
            return await response.json(loads=orjson.loads)

    async def events(self, path: str, body: bytes) -> AsyncGenerator[Json, None]:
        """The chunks of a streamed reply. Closing the generator hangs up, which cancels the request."""
        async with self._request(path, body) as response:
            rest, done = b"", False
            async for piece in response.content.iter_any():
                *lines, rest = (rest + piece).split(b"\n")
                for line in lines:
                    if not line.startswith(b"data:") or (done := line[5:].strip() == b"[DONE]"):
                        continue
                    event = orjson.loads(line[5:])
                    if event.get("error"):
                        raise ServerError(event["error"])
                    yield event
            if not done:
                raise ServerError({"message": "The server ended the stream before the reply was finished."})


async def _refusal(response: aiohttp.ClientResponse) -> ServerError:
    try:
        error = dict(orjson.loads(await response.read())["error"])
    except (ValueError, KeyError, TypeError):
        error = {"message": f"{response.url} answered {response.status} {response.reason}."}
    if response.status == 401:
        error["message"] = "The server wants its API key. Give it with --api-key or LING_API_KEY."
    return ServerError(error, response.status)
