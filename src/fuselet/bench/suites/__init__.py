"""Every file here is found by name, and defines `suites(device)`, which yields its suites for that device.

    def suites(device):
        def case():
            v, g = torch.randn(512, 512, device=device), torch.randn(512, 1, device=device)
            contenders = {
                "torch": lambda: partial(torch._weight_norm, v, g, 0),
                FUSELET: lambda: partial(fuselet.weight_norm, v, g),
            }
            return Workload(contenders, floor_bytes=2 * size_in_bytes(v))

        targets = [faster(1.2, "torch"), within(1.1, FLOOR)]
        yield Suite("weight_norm", "weight norm", run_time(device), {"512": case}, targets, peers=["torch"])

Listing must stay cheap: make tensors, and import optional packages, only inside a case.
"""

from __future__ import annotations

import importlib
import pkgutil

import torch

from fuselet.bench.suite import Suite


def discover(device: torch.device) -> list[Suite]:
    modules = (
        importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)
    )
    return [suite for module in modules for suite in module.suites(device)]
