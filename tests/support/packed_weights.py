"""Random packed weights of every kind of encoding, beside their exact values."""

import torch

from fuselet.ops.packed.layout import Groups, interleave
from fuselet.ops.packed.weight import PackedWeight

_WHOLE_TABLE = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

# The bits, the group, and what else there is. Each is named for a format that has it.
KINDS = {
    "gptq4": (4, 128, {"zeros"}),
    "gptq4_act_order": (4, 64, {"zeros", "order"}),
    "gptq8": (8, 128, {"zeros"}),
    "q4_0": (4, 32, {"zero"}),
    "q5_1": (5, 32, {"mins"}),
    "q8_0": (8, 32, {"zero"}),
    "int8_by_row": (8, None, {"zero"}),
    "q2_k": (2, 16, {"mins", "super"}),
    "q3_k": (3, 16, {"zero", "super"}),
    "q4_k": (4, 32, {"mins", "super"}),
    "q6_k": (6, 16, {"zero", "super"}),
    "iq4_nl": (4, 32, {"whole_table"}),
    "nf4": (4, 64, {"table"}),
    "fp8": (8, None, {"float8"}),
}


def random_groups(kind, columns, depth, group=None):
    bits, usual, has = KINDS[kind]
    group = group or usual or depth
    shape = columns, -(-depth // group)
    codes = torch.randint(1 << bits, (columns, depth), dtype=torch.uint8)
    groups = Groups(codes, bits, (torch.randn(shape) / (1 << bits)).half(), group=group)
    if "zero" in has:
        groups = groups._replace(zero=1 << bits - 1)
    if "zeros" in has:
        groups = groups._replace(zero=torch.randint(1 << bits, shape, dtype=torch.uint8))
    if "order" in has:
        groups = groups._replace(group_index=torch.randperm(depth) // group)
    if "mins" in has:
        groups = groups._replace(mins=torch.randn(shape).half())
    if "super" in has:
        wide = (torch.randn(2, columns, depth // 256) / (32 << bits)).half()
        groups = groups._replace(scales=torch.randint(-32, 32, shape, dtype=torch.int8), super_scales=wide[0])
        if "mins" in has:
            groups = groups._replace(mins=torch.randint(64, shape, dtype=torch.uint8), super_mins=wide[1])
    if "whole_table" in has:
        groups = groups._replace(table=_WHOLE_TABLE)
    if "table" in has:
        groups = groups._replace(table=torch.linspace(-1.3, 1.4, 16).sin().tolist(), scales=torch.rand(shape))
    if "float8" in has:
        codes = torch.randn(columns, depth).mul(60).to(torch.float8_e4m3fn).view(torch.uint8)
        groups = groups._replace(codes=codes, is_float8=True)
    return groups


def values(groups):
    depth = groups.codes.shape[1]
    k = torch.arange(depth)
    index = k // groups.group if groups.group_index is None else groups.group_index

    def factor(own, shared):
        return own.float()[:, index] * (1 if shared is None else shared.float()[:, k // 256])

    if groups.is_float8:
        levels = groups.codes.view(torch.float8_e4m3fn).float()
    elif groups.table:
        levels = torch.tensor(groups.table, dtype=torch.float32)[groups.codes.long()]
    else:
        levels = groups.codes.float() - (
            groups.zero[:, index] if torch.is_tensor(groups.zero) else groups.zero
        )
    weights = factor(groups.scales, groups.super_scales) * levels
    return weights if groups.mins is None else weights + factor(groups.mins, groups.super_mins)


def packed(kind, columns, depth, dtype=torch.bfloat16, device="cpu", group=None):
    """A `PackedWeight`, and its float32 values on the same device."""
    groups = random_groups(kind, columns, depth, group)
    packing = interleave([groups], columns, dtype, torch.device(device))
    return PackedWeight(columns, packing), values(groups).to(device)
