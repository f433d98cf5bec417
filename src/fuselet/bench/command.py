"""`fuselet bench`, from its options to its exit status."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path

import torch

from fuselet import config
from fuselet.bench import chart, report, runner
from fuselet.bench.runner import BadChoice
from fuselet.bench.suite import Results
from fuselet.bench.suites import discover


def bench(options: Namespace) -> int:
    """Returns 1 if fuselet failed or was wrong in any case. A missed target is not an error."""
    device = _device(options.device)
    everything = discover(device)
    suites = runner.select(everything, options.cases)
    peers = runner.choose_peers(everything, options.peers, options.without)
    if options.list:
        print("\n".join(f"{suite.name}/{case}" for suite in suites for case in suite.cases))
        return 0
    if device.type in config.disabled_devices():
        raise BadChoice(f"FUSELET_DISABLE turns fuselet off on {device.type}, so there is nothing to measure")
    files = [
        (path, write)
        for path, write in ((options.json, report.as_json), (options.plot, chart.as_svg))
        if path
    ]
    for path, _ in files:
        _check_destination(path)

    machine = report.describe_machine(device)
    print(machine, flush=True)
    tables: list[Results] = []
    for table in runner.run(suites, device, peers):
        tables.append(table)
        print(f"\n{report.as_text(table)}", flush=True)
        for path, write in files:  # after every suite, so that an interrupted run keeps what it measured
            path.write_text(write(tables, machine), encoding="utf-8")
    print(f"\n{report.summary(tables)}")
    return 1 if report.failures(tables) else 0


def _device(name: str | None) -> torch.device:
    gpus = torch.cuda.device_count()
    present = ["cpu", *(["cuda"] if gpus else []), *(f"cuda:{k}" for k in range(gpus))]
    if name is not None and name not in present:
        raise BadChoice(f"--device is {name!r} but this machine has {', '.join(present)}")
    device = torch.device(name or ("cuda" if gpus else "cpu"))
    if device.index is not None:
        torch.cuda.set_device(device)
    return device


def _check_destination(path: Path) -> None:
    if path.is_dir():
        raise BadChoice(f"cannot write {path}: it is a directory")
    if not path.parent.is_dir():
        raise BadChoice(f"cannot write {path}: there is no directory {path.parent}")
