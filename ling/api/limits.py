"""The most that one request may hold. docs/api.md states these."""

BODY_BYTES = 8 * 2**20
BODY_BRACKETS = 200_000  # each may open a list or an object, and parsing those holds the GIL
MESSAGES = 8192
SAMPLES = 128  # n
CHOICES = 1024  # prompts times n
STOP_STRINGS = 64
STOP_STRING_CHARACTERS = 1024
LISTED_TOKENS = 2**16  # in logit_bias or stop_token_ids
TOP_LOGPROBS = 20
TOOLS = 512
SCHEMA_DEPTH = 64  # levels of JSON, of which a nested object takes two
SCHEMA_VALUES = 10_000  # JSON values in one schema; this bounds how deep llguidance recurses
CACHE_SALT_CHARACTERS = 1024
WHOLE_REPLY_LOGPROBS = 2**22  # held in memory for a reply that is not streamed, alternatives included
UNREAD_TOKENS = 2**18  # that a stream's reader may fall behind by; each alternative in `logprobs` counts as one
