"""Check that this machine can serve a model, and say what to do where it cannot.

No weights are downloaded or loaded. On a GPU, the kernels are compared with the PyTorch decoder.

example:
  ling doctor --model inclusionAI/Ling-mini-2.0 --quantize int4
"""

import argparse
import json
from dataclasses import asdict

from ling.settings import add_flags, from_args

_FLAGS = ("model", "device", "quantize", "random_weights", "host", "port", "api_key", "allow_no_api_key")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, _FLAGS)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    from ling.doctor import examine

    findings = []
    for name, finding in examine(from_args(args)):
        findings.append({"check": name, **asdict(finding)})
        if not args.json:
            remedy = f"\n{'':21}{finding.remedy}" if finding.remedy else ""
            print(f"{finding.status:<6}{name:<15}{finding.detail}{remedy}", flush=True)
    failures = sum(finding["status"] == "fail" for finding in findings)
    if args.json:
        print(json.dumps({"version": 1, "ok": not failures, "checks": findings}, indent=2))
    else:
        print(f"\n{failures} of {len(findings)} checks failed." if failures else "\nNo check failed.")
    return int(failures > 0)
