"""What `Engine.submit` raises, and what an `Update` may carry."""


class EngineError(RuntimeError):
    pass


class InvalidRequest(EngineError, ValueError):
    """The caller's mistake. `param` names a field of `SamplingParams`, or is "prompt"."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ContextTooLong(InvalidRequest):
    pass


class QueueFull(EngineError):
    pass


class QueueTimeout(EngineError):
    pass


class Unavailable(EngineError):
    """The engine is starting, draining, stopped or broken."""
