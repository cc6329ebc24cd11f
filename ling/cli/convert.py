"""Write a quantised checkpoint in the compressed-tensors format.

Serving it gives exactly the answers of --quantize. If it is interrupted, run the same command again to resume.

example:
  ling convert --model inclusionAI/Ling-mini-2.0 --quantize int4 --out Ling-mini-int4
"""

import argparse
import json
import shlex
from pathlib import Path

from ling.settings import SettingsError, add_flags, from_args


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, ["model", "quantize", "device"])
    parser.add_argument("--out", required=True, type=Path, metavar="FOLDER", help="a new or empty folder")
    parser.add_argument("--json", action="store_true", help="print one JSON object at the end")


def run(args: argparse.Namespace) -> None:
    settings, out = from_args(args), args.out.expanduser()
    if not settings.model or not settings.quantize:
        raise SettingsError("Name the checkpoint with --model, and give --quantize int4 or --quantize int8.")

    from ling.engine.ranks import lone_mesh
    from ling.model.convert import check_convertible, convert
    from ling.model.hub import find_model, read_config

    device = lone_mesh(settings).device
    check_convertible(read_config(settings.model))  # before a long download
    convert(find_model(settings.model), out, settings.quantize, device)
    size = sum(path.stat().st_size for path in out.iterdir())
    if args.json:
        print(json.dumps({"out": str(out), "quantize": settings.quantize, "bytes": size}))
    else:
        print(f"Wrote {size / 1e9:.2f} GB. Run it with:\n  ling serve --model {shlex.quote(str(out))}")
