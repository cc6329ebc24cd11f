"""A fast OpenAI-compatible server for Ling models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ling.engine.request import SamplingParams
    from ling.llm import LLM, Completion

__all__ = ["LLM", "Completion", "SamplingParams"]


def __getattr__(name: str) -> Any:
    """Import on first use, so that `ling --help` does not wait for torch."""
    if name not in __all__:
        raise AttributeError(f"module 'ling' has no attribute {name!r}")
    return getattr(import_module("ling.engine.request" if name == "SamplingParams" else "ling.llm"), name)
