"""LING_MODEL=inclusionAI/Ling-mini-2.0 LING_TP=2 gunicorn -c launch/gunicorn.conf.py chat_server:app"""

from ling.server.gunicorn import on_starting, pre_fork  # noqa: F401
from ling.settings import from_args

_settings = from_args()

bind = f"[{_settings.host}]:{_settings.port}" if ":" in _settings.host else f"{_settings.host}:{_settings.port}"
worker_class = "ling.server.gunicorn.RankZero"
timeout = 120  # of a frozen event loop; weights load on another thread, for as long as they take
graceful_timeout = int(_settings.drain_timeout) + 10
control_socket_disable = True  # its default path is shared by all of a user's jobs
