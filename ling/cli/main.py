"""The `ling` command.

A command is the module `ling.cli.<name>`, imported only when chosen. It has `add_arguments(parser)` and
`run(args)`, which returns an exit status or None. Its docstring, with an example, heads its `--help`.
"""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

COMMANDS = {
    "serve": "run the OpenAI-compatible server",
    "chat": "chat in the terminal",
    "run": "answer one prompt, or a file of requests",
    "info": "describe a model from its config",
    "plan": "find the split and precision that fit your GPUs",
    "doctor": "check this machine and a checkpoint",
    "convert": "write a quantised checkpoint",
    "bench": "measure an OpenAI-compatible server",
    "eval": "measure perplexity, and what quantising costs",
}


def _parser(chosen: str | None) -> argparse.ArgumentParser:
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        prog="ling",
        description="A fast OpenAI-compatible server for Ling 2.0 models.",
        epilog="example:\n  ling serve --model inclusionAI/Ling-mini-2.0 --quantize int4",
        formatter_class=layout,
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, formatter_class=layout)
        if name == chosen:
            module = importlib.import_module(f"ling.cli.{name}")
            command.description = module.__doc__
            module.add_arguments(command)
            command.set_defaults(run_command=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    args = _parser(argv[0]).parse_args(argv, argparse.Namespace(argv=argv))
    try:
        status = args.run_command(args)
        sys.stdout.flush()
        return status or 0
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `ling info | head -1`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if "debug" in (getattr(args, "log_level", None), os.environ.get("LING_LOG_LEVEL")):
            raise
        print(f"ling {argv[0]}: {str(error) or type(error).__name__}", file=sys.stderr)
        if not isinstance(error, (ValueError, OSError, RuntimeError)) and type(error).__module__ == "builtins":
            print(f"This {type(error).__name__} is a bug; LING_LOG_LEVEL=debug shows where.", file=sys.stderr)
        return 1
