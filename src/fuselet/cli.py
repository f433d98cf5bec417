"""The `fuselet` command."""

from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path

import fuselet


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        return int(options.run(options))
    except (ValueError, OSError) as error:  # a bad choice, setting or path
        print(f"fuselet {options.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130


def _parser() -> ArgumentParser:
    parser = ArgumentParser(prog="fuselet", description="A just-in-time fusion compiler for PyTorch.")
    parser.add_argument("--version", action="version", version=f"fuselet {fuselet.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    bench = commands.add_parser("bench", help="measure fuselet beside eager and torch.compile")
    bench.set_defaults(run=_bench)
    bench.add_argument(
        "cases",
        nargs="*",
        metavar="CASE",
        help="parts of a case's name, or globs of them: forward, rms_norm/bfloat16, 'lstm*' (default: all)",
    )
    bench.add_argument("--list", action="store_true", help="print the names of the cases and stop")
    bench.add_argument("--device", metavar="D", help="cpu, cuda or cuda:N (default: cuda if there is one)")
    bench.add_argument("--peers", metavar="A,B", type=_names, help="measure only these peers, such as eager")
    bench.add_argument(
        "--without",
        metavar="A,B",
        type=_names,
        default=[],
        help="leave out these peers, such as torch.compile",
    )
    bench.add_argument("--json", metavar="F", type=Path, help="write the figures and verdicts to this file")
    bench.add_argument("--plot", metavar="F", type=Path, help="draw the speed-ups in this SVG file")

    info = commands.add_parser("info", help="show versions, targets and which launcher is in use")
    info.set_defaults(run=_info)

    cache = commands.add_parser("cache", help="show or clear the disk cache of kernels")
    cache.set_defaults(run=_cache)
    cache.add_argument("action", nargs="?", choices=["clear"], help="remove every entry")
    return parser


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _bench(options: Namespace) -> int:
    try:
        from fuselet.bench.command import bench
    except ModuleNotFoundError as error:
        raise ValueError(
            f"{error.name} is missing: install the `bench` extra, as in pip install '.[bench]'"
        ) from None

    return bench(options)


def _info(options: Namespace) -> int:
    from fuselet.runtime.info import describe

    _print_fields({"fuselet": fuselet.__version__, **describe()})
    return 0


def _cache(options: Namespace) -> int:
    from fuselet.runtime import cache

    if options.action == "clear":
        print(f"kernels removed: {cache.clear()}")
    summary = cache.summary()
    size = f"{summary.nbytes / 2**20:.2f} MiB of at most {summary.limit / 2**20:.0f} MiB"
    _print_fields({"directory": str(summary.directory), "kernels": str(summary.entries), "size": size})
    return 0


def _print_fields(fields: Mapping[str, str]) -> None:
    width = max(map(len, fields))
    for name, value in fields.items():
        print(f"{name:{width}}  {value}")
