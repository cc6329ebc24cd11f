"""The tags with which models mark parts of a reply."""

TOOL_CALL_OPEN = "<tool_call>"
TOOL_CALL_CLOSE = "</tool_call>"
GRANITE_TOOL_CALL = "<|tool_call|>"  # opens a JSON list of calls that runs to the end of the reply
THINK_OPEN = "<think>"
THINK_CLOSE = "</think>"
