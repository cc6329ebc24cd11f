import asyncio
import json
from pathlib import Path

import pytest
from aiohttp import test_utils, web
from hypothesis import given
from hypothesis import strategies as st

from ling.bench import load
from ling.bench.limits import Limits
from ling.bench.trace import Trace, Unmeasurable, decode_rate
from ling.cli.main import main
from ling.client import Client, ServerError
from ling.model.config import ModelConfig
from tests.servers import free_port

MINI = ModelConfig.from_folder(Path(__file__).parent.parent / "fixtures/shapes/ling-mini")


@given(st.lists(st.tuples(st.floats(0, 1), st.integers(1, 16)), min_size=1, max_size=8))
def test_the_rate_does_not_depend_on_chunk_sizes_or_on_when_rows_start(rows):
    traces = []
    for start, chunk in rows:
        counts = list(range(1, 400, chunk))
        traces.append(Trace(0, [start + count / 100 for count in counts], counts))
    assert decode_rate(traces) == pytest.approx(100 * len(rows))


def test_only_the_time_when_all_rows_decode_counts():
    alone_at_first = Trace(0, [0, 1, 2, 3, 4], [1, 101, 201, 211, 221])
    alone_at_last = Trace(0, [2, 3, 4, 5], [1, 11, 21, 121])
    assert decode_rate([alone_at_first, alone_at_last]) == 20
    with pytest.raises(Unmeasurable):
        decode_rate([Trace(0, [0, 1], [1, 2]), Trace(0, [2, 3], [1, 2])])


def test_pauses_and_gaps():
    trace = Trace(0, [0, 9, 10, 14, 15, 30], [1, 2, 3, 5, 6, 7])
    assert trace.longest_pause(9.5, 12) == 4
    assert trace.token_gaps() == [9, 1, 2, 2, 1, 15]


@pytest.mark.parametrize(
    ("work", "rate"),
    [((1, 1, 1024), 1420), ((1, 1, 16384), 1110), ((64, 1, 1024), 6730), ((1, 8192, 8192), 358_000)],
)
def test_limits_of_ling_mini_on_an_h100(work, rate):
    assert work[0] * work[1] / Limits(MINI, None, 3.21e12, 798e12).seconds(*work) == pytest.approx(rate, rel=0.02)


def test_the_table_from_a_real_server(tiny_server, tiny_model, capsys, monkeypatch):
    monkeypatch.setattr(load, "MIXED_PROMPTS", (50, 200))
    monkeypatch.setattr(load, "MIXED_ANSWERS", (8, 16))
    sizes = "--rows 1,4 --prompt 20 --tokens 48 --prompts 64,256 --long-context 1000000 --requests 3 --runs 2"
    assert main(["bench", "--url", f"{tiny_server.url}/v1/", "--model", str(tiny_model), "--json", *sizes.split()]) == 0
    out, table = capsys.readouterr()
    lines = {line["name"]: line for line in json.loads(out)["lines"]}
    assert len(lines) == 12 and all(name in table for name in lines)
    assert "the server's context is" in lines.pop("decode, 1 row, context 1,000,000")["skipped"]
    assert "--host-cache" in lines.pop("first token, 256 restored + 32 new")["skipped"]
    assert lines["decode, 1 row, held to a JSON schema"]["free"] > 0
    assert lines["first token, 256 cached + 32 new"]["cached_tokens"] == 256
    assert 0 < lines["decode, 4 rows"]["value"] < lines["decode, 4 rows"]["limit"]
    assert all(line["value"] > 0 for line in lines.values())


def decode_against_script(ending):
    """One run against a server that streams until its gauge has been read twice."""
    readings = []

    async def complete(request):
        await (response := web.StreamResponse()).prepare(request)
        count = 0
        while len(readings) < 2:
            count += 4
            await response.write(b': waiting\r\n\r\ndata: {"choices": [{}], "usa')
            await asyncio.sleep(0.005)
            await response.write(b'ge": {"completion_tokens": %d}}\r\n\r\n' % count)
        await response.write(ending)
        return response

    async def page(request):
        readings.extend([1] * (request.path == "/metrics"))
        return web.Response(text='ling:distinct_experts_per_layer{model_name="my model"} 57.0\n')

    async def run():
        app = web.Application()
        app.add_routes([web.post("/v1/completions", complete), web.get("/{path:.*}", page)])
        async with test_utils.TestServer(app) as server, Client(str(server.make_url("")), None) as client:
            return await load.Load(client, {"id": "my model", "owned_by": "ling"}, 100).decode(2, 8, 1000)

    return asyncio.run(run())


def test_distinct_experts_are_read_while_rows_decode():
    assert decode_against_script(b"data: [DONE]\n\n")["experts"] == 57


@pytest.mark.parametrize(
    ("ending", "message"), [(b"", "ended the"), (b'data: {"error": {"message": "Lost"}}\n', "Lost")]
)
def test_a_broken_stream_gives_no_figure(ending, message):
    with pytest.raises(ServerError, match=message):
        decode_against_script(ending)


def test_no_server(capsys):
    assert main(["bench", "--url", f"127.0.0.1:{free_port()}"]) == 1
    assert "No server answers" in capsys.readouterr().err
