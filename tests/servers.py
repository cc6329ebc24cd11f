"""Real server processes for tests."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import httpx
import openai
import psutil

from ling.batch import BLOCK_TOKENS
from ling.engine import budget
from ling.model.config import ModelConfig, Shard
from ling.model.memory import kv_block_bytes, weight_bytes

ROOT = Path(__file__).parent.parent
PATIENCE = 300  # seconds; only a failing test waits this long

PYTHON = (sys.executable, "chat_server.py")
GUNICORN = (sys.executable, "-m", "gunicorn", "-c", "launch/gunicorn.conf.py", "chat_server:app")


def memory_for_cache(folder, tokens, max_batch_size, tp=1):
    """The --memory-limit, in bytes, that leaves each float32 rank a KV cache of `tokens`."""
    config = ModelConfig.from_folder(folder)
    shard = Shard.of(config, tp, tp)
    taken = weight_bytes(config, shard, 4) + budget.slot_bytes(config, max_batch_size) + budget.CPU_RUNTIME_BYTES
    return taken + (tokens // BLOCK_TOKENS + 1) * kv_block_bytes(config, shard, 4)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, what, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.05)
    return result


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Server:
    """`with Server("--model", folder) as server` waits until it is healthy, and kills what is left afterwards.

    `launcher` is the command before the flags. With `ready=False` nothing is waited for.
    """

    def __init__(self, *flags, launcher=PYTHON, env=None, ready=True, port=None):
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._command = [str(word) for word in (*launcher, *flags)]
        self._env = {name: value for name, value in os.environ.items() if not name.startswith("LING_")}
        self._env |= {
            "LING_PORT": str(self.port),
            "OMP_NUM_THREADS": "1",
            "PYTHONPATH": f"{ROOT}:{os.getenv('PYTHONPATH', '')}",
        }
        self._env |= {name: str(value) for name, value in (env or {}).items()}
        self._ready = ready
        self._family = set()

    def __enter__(self):
        self._output = tempfile.NamedTemporaryFile("w+", prefix="ling-server-")
        self.process = subprocess.Popen(
            self._command, cwd=ROOT, env=self._env, stdin=subprocess.DEVNULL, stdout=self._output, stderr=self._output
        )
        self._family.add(psutil.Process(self.process.pid))
        try:
            if self._ready:
                self.wait_ready()
        except BaseException:
            self.__exit__(AssertionError)
            raise
        return self

    def __exit__(self, error, *_):
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
        if error:
            print(self.log)
        self._output.close()

    @property
    def log(self):
        return Path(self._output.name).read_text(errors="replace")

    def client(self, api_key="none", **options):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=api_key, max_retries=0, timeout=PATIENCE, **options)

    def health(self):
        """The status of /health, or None if nothing answers."""
        with suppress(httpx.TransportError):
            return httpx.get(f"{self.url}/health", timeout=5, verify=False).status_code

    def wait_ready(self):
        wait_until(lambda: self.process.poll() is not None or self.health() == 200, "the server is ready")
        assert self.process.poll() is None, f"the server exited:\n{self.log}"
        self.processes()

    def processes(self):
        """The living processes that this server has been seen to start, itself included, oldest first."""
        for process in list(self._family):
            with suppress(psutil.NoSuchProcess):
                self._family.update(process.children(recursive=True))
        return sorted(filter(is_alive, self._family), key=lambda process: (process.create_time(), process.pid))

    def wait(self):
        """The exit status, once no process is left."""
        wait_until(lambda: not self.processes(), "every process has ended")
        return self.process.wait()

    def terminate(self):
        self.process.send_signal(signal.SIGTERM)
        return self.wait()
