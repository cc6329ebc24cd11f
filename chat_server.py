"""The server's entry point for python, torchrun and srun (`ling serve`), and for gunicorn (`chat_server:app`)."""

import sys
from typing import Any

from ling.cli.main import main


def __getattr__(name: str) -> Any:
    """`app` is built when gunicorn asks for it, so that importing this file starts nothing."""
    if name != "app":
        raise AttributeError(name)
    from ling.server.gunicorn import load_app

    return load_app()


if __name__ == "__main__":
    sys.exit(main(["serve", *sys.argv[1:]]))
