import pytest

from ling.api import app
from tests.api.scripted import HI, ScriptedEngine, Served

FRIEND = "https://chat.example"


@pytest.fixture(scope="module")
def guarded(tokenizer):
    with Served(ScriptedEngine(tokenizer), api_key="user-key", admin_key="admin-key", cors_origin=(FRIEND,)) as served:
        yield served


def bearer(key):
    return {"authorization": f"Bearer {key}"}


@pytest.mark.parametrize("headers", [{}, bearer("user-ke"), bearer("user-key2"), {"authorization": b"Bearer \xff"}])
def test_only_health_and_metrics_answer_without_the_key(guarded, headers):
    paths = guarded.http.get("/openapi.json", headers=bearer("user-key")).json()["paths"]
    routes = [(method, path.removeprefix("/v1")) for path, methods in paths.items() for method in methods]
    assert len(routes) > 12
    for method, path in [*routes, ("get", "/openapi.json"), ("get", "/absent"), ("get", "/health/x")]:
        expected = 200 if path in ("/health", "/metrics") else 401
        assert guarded.http.request(method, path, headers=headers).status_code == expected, path
        assert guarded.http.request(method, "/v1" + path, headers=headers).status_code in (expected, 401), path
    assert guarded.engine.requests == []


def test_the_chat_page_s_files_need_no_key_and_nothing_beside_them_is_served(tokenizer, tmp_path, monkeypatch):
    for name in ("index.html", "app.js", "__init__.py"):
        (tmp_path / name).write_text(name)
    monkeypatch.setattr(app, "WEB_FOLDER", tmp_path)
    with Served(ScriptedEngine(tokenizer), api_key="user-key") as served:
        page = served.http.get("/")
        assert page.text == "index.html" and page.headers["content-type"].startswith("text/html")
        assert "default-src 'self'" in page.headers["content-security-policy"]
        assert served.http.get("/app.js").text == "app.js"
        assert served.http.get("/__init__.py", headers=bearer("user-key")).status_code == 404


@pytest.mark.parametrize("path", ["/admin/cache", "/v1/admin/cache"])
def test_each_key_opens_only_its_own_routes(guarded, served, path):
    assert guarded.http.get(path, headers=bearer("admin-key")).json()["pinned_prompts"] == 0
    assert guarded.http.get(path, headers=bearer("user-key")).status_code == 401
    assert guarded.http.get("/v1/models", headers=bearer("admin-key")).status_code == 401
    assert guarded.http.get("/v1/models", headers={"authorization": "bearer user-key"}).status_code == 200
    assert served.http.get(path, headers=bearer("admin-key")).status_code == 403


def test_a_named_origin_passes_the_preflight_and_can_read_errors(guarded):
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    preflight = guarded.http.options("/v1/chat/completions", headers={"origin": FRIEND, **asking})
    assert (preflight.status_code, preflight.headers["access-control-allow-origin"]) == (200, FRIEND)
    refused = guarded.http.get("/v1/models", headers={"origin": FRIEND})
    assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (401, FRIEND)
    assert guarded.http.get("/v1/models", headers={"origin": FRIEND + ".org", **bearer("user-key")}).status_code == 403


@pytest.mark.parametrize(
    ("origin", "host", "status"),
    [
        ("http://127.0.0.1:8000", "127.0.0.1:8000", 200),
        ("http://localhost:8000", "localhost:8000", 200),
        ("http://[::1]:8000", "[::1]:8000", 200),
        ("http://localhost:3000", "localhost:8000", 403),
        ("https://other.example", "localhost:8000", 403),
        ("null", "localhost:8000", 403),
        ("http://rebound.example:8000", "rebound.example:8000", 403),
    ],
)
def test_a_page_from_another_origin_starts_no_work(served, engine, origin, host, status):
    headers = {"origin": origin, "host": host, "content-type": "text/plain"}
    assert served.http.post("/v1/chat/completions", json={"messages": HI}, headers=headers).status_code == status
    assert len(engine.requests) == (status == 200)
