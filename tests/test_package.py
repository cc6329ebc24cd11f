import shutil
import subprocess
import sys

from ling.cli.main import COMMANDS
from tests.servers import ROOT, Server


def test_the_wheel_serves_outside_the_checkout(tmp_path, tiny_model):
    source, target = tmp_path / "source", tmp_path / "installed"
    shutil.copytree(ROOT / "ling", source / "ling", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.py", "pyproject.toml", "chat_server.py"):
        shutil.copy(ROOT / name, source)
    pip = (sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation", "--no-compile")
    subprocess.run([*pip, "--target", target, source], check=True)

    def files(folder):
        return {path.relative_to(folder) for path in (folder / "ling").rglob("*") if path.is_file()}

    assert files(target) == files(source)
    launcher = ("env", "--chdir", tmp_path, target / "bin/ling", "serve")
    with Server("--model", tiny_model, "--device", "cpu", launcher=launcher, env={"PYTHONPATH": target}) as server:
        reply = server.client().completions.create(model=str(tiny_model), prompt="Hello", max_tokens=3, temperature=0)
        assert reply.usage.completion_tokens == 3
        assert server.terminate() == 0


def test_help_and_imports_load_no_heavy_library():
    script = """
import contextlib, sys, chat_server
for argv in (["--help"], ["serve", "--help"]):
    with contextlib.suppress(SystemExit):
        chat_server.main(argv)
assert not {"torch", "numpy", "fastapi"} & set(sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    assert all(word in output for word in (*COMMANDS, "--memory-limit"))
