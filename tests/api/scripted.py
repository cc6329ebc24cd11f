"""An engine that writes what a test tells it to, behind the real application on a real socket."""

import json
import socket
import threading
import time
from queue import SimpleQueue

import httpx
import openai
import uvicorn

from ling.api.app import create_app
from ling.engine.request import TokenScore, Update
from ling.engine.stats import Stats
from ling.settings import Settings
from tests.servers import PATIENCE, wait_until

HI = [{"role": "user", "content": "Hi"}]


def events(text):
    """The JSON events of a whole stream, whose framing is checked on the way."""
    *blocks, done, rest = text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "") and "\r" not in text
    data = [block for block in blocks if not block.startswith(":")]
    assert all(block.startswith("data: ") and "\n" not in block for block in data)
    return [json.loads(block.removeprefix("data: ")) for block in data]


class ScriptedEngine:
    """Answers every request with `reply`, a token an update. With no reply, the test calls the listeners itself."""

    model_name = model_source = "scripted"
    quantize, settings = None, Settings()
    max_model_len = 4096

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self._work = SimpleQueue()
        threading.Thread(target=self._answer, daemon=True).start()
        self.reset()

    def reset(self):
        self.state, self.reply, self.refusal = "ready", "Hello.", None
        self.requests, self.cancelled = [], []

    def submit(self, *requests):
        if self.refusal:
            raise self.refusal
        self.requests += requests
        if self.reply is not None:
            for request in requests:
                self._work.put((request, self.tokenizer.encode(self.reply)))

    def cancel(self, request):
        self.cancelled.append(request)

    def stats(self):
        return Stats()

    @property
    def last_prompt(self):
        return self.tokenizer.decode(self.requests[-1].prompt)

    def _answer(self):
        while True:
            request, tokens = self._work.get()
            tokens = [*tokens, self.tokenizer.stop_token_ids[0]]
            ends_with = "stop" if len(tokens) <= (request.params.max_tokens or len(tokens)) else "length"
            *body, last = tokens[: request.params.max_tokens]
            scores = None if request.params.logprobs is None else [TokenScore(-1.0, [])]
            for token in body:
                request.listener(Update([token], scores))
                time.sleep(0.0003)  # lets most tokens travel alone
            request.listener(Update([last], scores, finish_reason=ends_with))


class Served:
    def __init__(self, engine, **settings):
        self.engine = engine
        self._socket = socket.create_server(("127.0.0.1", 0))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.address = self._socket.getsockname()
        self.url = "http://{}:{}".format(*self.address)
        config = uvicorn.Config(create_app(engine, Settings(**settings)), log_config=None, access_log=False)
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=([self._socket],), daemon=True)
        self.http = httpx.Client(base_url=self.url, timeout=PATIENCE, trust_env=False)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=settings.get("api_key", "-"), max_retries=0)

    def __enter__(self):
        self._thread.start()
        wait_until(lambda: self._server.started, "the server listens")
        return self

    def __exit__(self, *exception):
        self.http.close()
        self.client.close()
        self._server.should_exit = True
        self._thread.join(PATIENCE)

    def chat(self, messages=HI, **fields):
        return self.client.chat.completions.create(model=self.engine.model_name, messages=messages, **fields)

    def post(self, path="/v1/chat/completions", **fields):
        return self.http.post(path, json={"messages": HI, "prompt": "Hi"} | fields)

    def send_raw(self, **fields):
        """A connection that has sent a chat request and reads nothing."""
        body = json.dumps({"messages": HI} | fields).encode()
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(self.address)
        connection.sendall(
            b"POST /v1/chat/completions HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
        )
        return connection
