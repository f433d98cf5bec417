"""Pieces of a transformer, and packed weight formats, in plain torch as a user writes them."""

import torch
import torch.nn.functional as F


def rms_norm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def rotary(q, cos, sin):
    first, second = q[..., : q.shape[-1] // 2], q[..., q.shape[-1] // 2 :]
    return q * cos + torch.cat((-second, first), -1) * sin


def attention_inputs(x, norm, wq, wk, wv, cos, sin, keys, values, position):
    hidden = rms_norm(x, norm)
    q, k, v = (
        F.linear(hidden, w).view(*x.shape[:-1], -1, cos.shape[-1]).transpose(1, 2) for w in (wq, wk, wv)
    )
    keys.index_copy_(2, position, rotary(k, cos, sin))
    values.index_copy_(2, position, v)
    return rotary(q, cos, sin)


def feed_forward(x, norm, gate, up, down):
    hidden = rms_norm(x, norm)
    return x + F.linear(F.silu(F.linear(hidden, gate)) * F.linear(hidden, up), down)


# Each format takes bytes of shape [N, blocks, 16], a scale for each block, and a table of 16 values.


def int8(codes, scales, table):
    return codes.flatten(1).to(table.dtype) * scales[:, 0]


def low_then_high(codes, scales, table):
    """As GGUF's Q4_0."""
    return ((torch.cat([codes & 15, codes >> 4], -1).float() - 8) * scales.float()).to(table.dtype).flatten(1)


def interleaved_lookup(codes, scales, table):
    """As NF4."""
    return (table[torch.stack([codes >> 4, codes & 15], -1).flatten(-2).long()] * scales).flatten(1)


def shifted_words(codes, scales, table):
    """As GPTQ, with two values in each word."""
    shifts = torch.arange(0, 8, 4, device=codes.device, dtype=torch.int32)
    return (((codes.int().unsqueeze(-1) >> shifts) & 15).flatten(-2).to(table.dtype) * scales).flatten(1)


def two_halves(codes, scales, table):
    """The low nibbles of a whole row, and then its high ones."""
    row = codes.flatten(1)
    return torch.cat([row & 15, row >> 4], -1).to(table.dtype)


FORMATS = [int8, low_then_high, interleaved_lookup, shifted_words, two_halves]
