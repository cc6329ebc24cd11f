from hypothesis import given, settings
from hypothesis import strategies as st

from ling.text.detokenizer import Detokenizer

TABLE = [b"a", b"b", b"ab", b"ba ", b" ", b"", b"\xe2", b"\x98", b"\x83a"]
groups = st.lists(st.lists(st.integers(0, len(TABLE) - 1), max_size=4), max_size=8)
stops = st.lists(st.text("ab \N{SNOWMAN}", min_size=1, max_size=4), max_size=3)


def text_of(tokens):
    raw = b"".join(TABLE[token] for token in tokens)
    return raw.removesuffix(b"\xe2\x98" if raw.endswith(b"\xe2\x98") else b"\xe2").decode(errors="replace")


@settings(max_examples=400, derandomize=True, deadline=None)
@given(groups, stops)
def test_any_grouping_gives_the_text_before_the_first_stop_string(groups, stops):
    tokens = [token for group in groups for token in group]
    expected = text_of(tokens), len(tokens)
    for count in range(len(tokens), 0, -1):
        text = text_of(tokens[:count])
        if starts := [text.index(stop) for stop in stops if stop in text]:
            expected = text[: min(starts)], count

    detokenizer = Detokenizer(TABLE, stops)
    sent = "".join(detokenizer.push(group) for group in groups if not detokenizer.stopped)
    assert (sent + detokenizer.finish(), detokenizer.count) == expected


def test_stop_strings_wait_for_min_tokens():
    detokenizer = Detokenizer(TABLE, ["b"], min_tokens=2)
    assert (detokenizer.push([1, 1, 0, 1, 0]), detokenizer.count) == ("bba", 4)
