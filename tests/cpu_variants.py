"""Regions that take the CPU's paths for large inputs on small ones."""

import torch

from fuselet import compiler
from fuselet.targets.cpu import planning

SMALL_PIECES = planning.LIMITS._replace(
    longest_row=20,
    row_piece=16,
    longest_column=4,
    column_piece=lambda length, shapes: 3,
    row_partial_piece=lambda length, shapes: 3,
)


def cpu_region(graph, limits=planning.LIMITS):
    """Every launch of it runs on all of torch's threads."""

    def plan_for(hints, features):
        plan = planning.plan(graph, hints, features, limits)
        plan.launches[:] = [launch._replace(blocks=2) for launch in plan.launches]
        return plan

    plain = compiler.compile_graph(graph, torch.device("cpu"))
    return compiler.compile_plans(plan_for, [s.size for s in plain.symbols], plain.allocated, plain.device)
