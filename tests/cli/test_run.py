import json
import subprocess
import sys

import pytest

from ling.cli.main import main
from tests.servers import PATIENCE, ROOT

GREEDY = ("--temperature", "0", "--max-tokens", "6")


def ling_run(*words, stdin=b""):
    command = [sys.executable, "-m", "ling", "run", *map(str, words)]
    return subprocess.run(command, input=stdin, capture_output=True, cwd=ROOT, timeout=PATIENCE)


def user(text):
    return [{"role": "user", "content": text}]


def expected(server, messages):
    reply = server.client().chat.completions.create(model="tiny", messages=messages, temperature=0, max_tokens=6)
    return reply.choices[0].message.content


def test_piped_text_comes_before_the_prompt(tiny_server):
    done = ling_run("--url", tiny_server.url, *GREEDY, "--system", "Be brief.", "Sum", "up", stdin="café\r\n".encode())
    messages = [{"role": "system", "content": "Be brief."}, *user("café\n\nSum up")]
    assert done.stdout.decode() == expected(tiny_server, messages) + "\n"
    assert (done.returncode, done.stderr) == (0, b"The answer was cut short at 6 tokens.\n")


def test_a_model_loaded_in_the_command_answers_as_the_server_does(tiny_server, tiny_model):
    done = ling_run("--model", tiny_model, "--device", "cpu", "--dtype", "float32", *GREEDY, "--json", "Hello")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["choices"][0]["message"]["content"] == expected(tiny_server, user("Hello"))


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_batch_keeps_its_order_and_a_bad_line_loses_no_other(tiny_server, tmp_path, capsys, encoding, newline):
    requests = [
        {"prompt": "slow", "max_tokens": 40, "ignore_eos": True, "stream": True},
        {"custom_id": "b", "method": "POST", "url": "/v1/chat/completions", "body": {"messages": user("é\u2028")}},
        {"id": 3, "messages": user("x"), "temperature": 9},
        "plain",
        {"question": "?"},
        7,
    ]
    lines = [json.dumps(request, ensure_ascii=False) for request in requests] + ["", '{"messages": [', '"\\ud800"']
    lines.append('{"prompt": "x", "max_tokens": NaN}')
    (file := tmp_path / "in.jsonl").write_text("\n".join(lines), encoding, newline=newline)
    assert main(["run", str(file), "--url", tiny_server.url, *GREEDY]) == 1
    out, errors = capsys.readouterr()
    results = [json.loads(line) for line in out.splitlines()]
    assert [result["line"] for result in results] == [1, 2, 3, 4, 5, 6, 8, 9, 10]
    assert [result["line"] for result in results if "error" in result] == [3, 5, 6, 8, 9, 10]
    assert results[0]["response"]["usage"]["completion_tokens"] == 40
    assert (results[1]["custom_id"], results[2]["id"], results[2]["error"]["param"]) == ("b", 3, "temperature")
    for result, text in ((results[1], "é\u2028"), (results[3], "plain")):
        assert result["response"]["choices"][0]["message"]["content"] == expected(tiny_server, user(text))
    assert "line 8: Not JSON" in errors and errors.endswith("6 of 9 requests failed.\n")


def test_a_line_in_another_encoding_is_refused_alone(tiny_server):
    done = ling_run("--batch", "-", "--url", tiny_server.url, *GREEDY, stdin='"café"\n"tea"\n'.encode("cp1252"))
    assert ["response" in json.loads(line) for line in done.stdout.splitlines()] == [False, True]
    assert b"line 1: The line is not UTF-8" in done.stderr


@pytest.mark.parametrize(
    ("words", "stdin", "message"),
    [
        ((), b"", "There is no prompt"),
        (("missing.jsonl",), b"", "Cannot read missing.jsonl"),
        (("Hi",), b"\x89PNG\xff", "not UTF-8"),
        (("Hi", "--model", "other"), b"", "The server has tiny, not other"),
        (("Hi", "--quantize", "int4"), b"", "leave out --quantize"),
    ],
)
def test_mistakes_get_one_plain_line(tiny_server, words, stdin, message):
    done = ling_run("--url", tiny_server.url, *words, stdin=stdin)
    assert (done.returncode, done.stdout, done.stderr.count(b"\n")) == (1, b"", 1)
    assert message in done.stderr.decode()
