"""Small inputs of the kinds that other fusers got wrong. Eager PyTorch on the CPU gives the right value.

Each table maps a name to a function and a builder of its arguments. `round_`, `div_`, `int_`, `bool_` and
`zero_` cases are exact, and `rng_` cases hold for any random stream. A comment names the public report that
showed the kind of fault ("pytorch#N" is in pytorch/pytorch); "variant" marks a case with no report.
"""

import torch
import torch.nn.functional as F

NAN, INF = float("nan"), float("inf")
f16, bf16, f32, f64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
u8, i8, i32, i64 = torch.uint8, torch.int8, torch.int32, torch.int64


def T(values, dtype=None):
    return torch.tensor(values, dtype=dtype)


def G(values, dtype=f32):
    return torch.tensor(values, dtype=dtype, requires_grad=True)


def ramp(*shape, dtype=f32):
    return torch.arange(torch.Size(shape).numel()).reshape(shape).to(dtype)


def _gates(x):
    p, q, r = x.chunk(3, dim=1)
    return p * q + r


def _ragged_chunks(x):
    return tuple(part * (k + 2) for k, part in enumerate(x.chunk(4, dim=-1)))


def _swap_halves(x, c, s):
    lo, hi = x.chunk(2, dim=-1)
    return x * c + torch.cat([-hi, lo], dim=-1) * s


def _read_then_write(x):
    before = x.square()
    x.square_()
    return before


def _bump_then_read_other(a, b):
    a.add_(10)
    return a * b


def _overlapping_pair():
    base = ramp(5)
    return base[:3], base[1:4]


def _write_own_transpose(x):
    x.copy_(x.t() + 1)
    return x


def _clamp_columns(x):
    y = x - 2
    y[:, ::2].clamp_(0, 1)
    y[:, 1::2].clamp_(0, 4)
    return y


def _mask_spread(row, grid):
    y = F.dropout(row, 0.5) * grid
    return (y.amax(0) - y.amin(0)).amax()


def _mask_shared(x):
    y = F.dropout(x, 0.5)
    return (y - y.sum(-1, keepdim=True) / x.shape[-1]).sum(-1).abs().amax() < 1e-2


def _neighbours_independent(x):
    y = F.dropout(x.t().contiguous(), 0.5)
    across = (y[:, 1:] == y[:, :-1]).float().mean()
    down = (y[1:] == y[:-1]).float().mean()
    return (across - 0.5).abs() < 0.05, (down - 0.5).abs() < 0.05


def _capped_gate(x, cap):
    a, b = x.chunk(2, dim=-1)
    return a.clamp(max=cap) * b.clamp(-cap, cap)


CASES = {
    # pytorch#93784
    "nan_maximum_minimum_either_side": (
        lambda a, b: (torch.maximum(a, b), torch.minimum(a, b)),
        lambda: (T([NAN, 1, 2], f16), T([5, NAN, 3], f16)),
    ),
    # variant
    "nan_clamp_tensor_bounds": (
        lambda x, lo, hi: x.clamp(lo, hi),
        lambda: (T([1.0, 1, 1]), T([NAN, 0, 5]), T([2, NAN, 3])),
    ),
    # pytorch#118266
    "nan_argmax_wins": (lambda x: x.sqrt().argmax(-1), lambda: (T([[-1.0, 9, 4], [4, -1, -1], [4, 9, 9]]),)),
    # variant
    "nan_in_untaken_where_branch": (lambda x: torch.where(x > 0, x.log(), x), lambda: (T([-1.0, 0, 1]),)),
    # pytorch#196039
    "zero_relu_keeps_sign": (lambda x: x.relu(), lambda: (T([-0.0, 0.0, -1.0]),)),
    # pytorch#187935
    "zero_signbit_float64": (lambda x: x.signbit(), lambda: (T([0.0, -0.0, -7], f64),)),
    # pytorch#197895
    "div_float_floor": (lambda a, b: a // b, lambda: (T([2.0, 3.0, -2.0]), T([0.2, 0.3, 0.2]))),
    # variant: multiplying by the reciprocal gives 0.99999994
    "div_scalar_is_not_reciprocal": (lambda x: (x / 41.0).floor(), lambda: (T([41.0, 82, 164]),)),
    # pytorch#184406 (the machine's divide instruction traps here)
    "div_int_min_by_minus_one": (lambda a, b: a // b, lambda: (T([-(2**31), 9], i32), T([-1, -1], i32))),
    # pytorch#194345
    "div_remainder_huge_ratio": (
        lambda a, b: (a % b, a.fmod(b)),
        lambda: (T([2.0**100, -(2.0**100)]), T([3.0, 3.0])),
    ),
    # pytorch#105264
    "int_uint8_wraps_before_widening": (lambda x: (x * 3).to(i32), lambda: (T([100, 200], u8),)),
    # pytorch#187018
    "int_uint8_neg_abs_cat_sum": (lambda x: torch.cat([-x.abs()] * 3).sum(), lambda: (T([250, 1], u8),)),
    # pytorch#191132
    "int_int32_overflow_wraps": (lambda x: ((x + 1).to(i64), x + 1 > x), lambda: (T([2**31 - 1], i32),)),
    # pytorch#121926
    "int_pow_negative_tensor_exponent": (lambda a, b: a**b, lambda: (T([2, 1, -1, -1]), T([-1, -5, -3, -2]))),
    # variant
    "int_abs_of_minimum_and_sum_widens": (
        lambda x: (x.abs().float(), x.sum()),
        lambda: (T([-128, -128], i8),),
    ),
    # pytorch#174069
    "bool_max_index_is_first_true": (lambda m: m.max(0)[1], lambda: (T([False, False, True, True]),)),
    # variant
    "bool_cast_is_not_truncation": (
        lambda x, k: (x.bool(), k.bool()),
        lambda: (T([0.25, NAN, -0.0]), T([256, 2**32, 0])),
    ),
    # pytorch#182131
    "round_half_add_then_sum": (
        lambda a, b: (a.half() + b.half()).float().sum(),
        lambda: (T([2048.0] * 3), T([1.0] * 3)),
    ),
    # pytorch#182225
    "round_bf16_rotary": (
        _swap_halves,
        lambda: (T([[17, 19, 23, 29]], bf16), T([17, 17, 17, 17], bf16), T([13, 11, 13, 11], bf16)),
    ),
    # variant: the scalar is rounded to the tensor's dtype before comparing
    "round_compare_with_scalar": (lambda h, s: (h == 0.1, s == 0.1), lambda: (T([0.1], bf16), T([0.1]))),
    # variant
    "round_half_to_even": (lambda x: x.round(), lambda: (T([0.5, 1.5, 2.5, -0.5, 0.49999997]),)),
    # variant
    "round_float64_constant_in_full": (lambda x: x * 0.1 + 1e-300, lambda: (T([3.0, 0.0], f64),)),
    # pytorch#93784
    "promote_int_clamp_float_bound": (lambda k: k.clamp(min=1.5), lambda: (T([0, 3]),)),
    # pytorch#14336
    "promote_each_output_own_dtype": (
        lambda x, d, k: (x + 1, x > 1, x + d, k + 1),
        lambda: (T([1, 2], f16), T([1, 2], f64), T([1, 2], i32)),
    ),
    # pytorch#8560
    "shape_all_zero_dim": (lambda a, k: (a * k.type_as(a) + a, a.sum(0)), lambda: (T(1.5), T(4))),
    # pytorch#14483, pytorch#14503
    "shape_cat_does_not_broadcast": (
        lambda a, b: torch.cat([a * 2, b - 1]),
        lambda: (ramp(1, 2), ramp(3, 2)),
    ),
    # pytorch#14483
    "shape_chunk_uneven": (_ragged_chunks, lambda: (ramp(1, 7),)),
    # variant: the short last chunk broadcasts
    "shape_chunk_last_broadcasts": (_gates, lambda: (ramp(2, 5),)),
    # variant: a broadcast operand must be counted once per output element
    "shape_sum_after_broadcast": (
        lambda c, r: ((c + r).sum(1), c.sum(1), c.expand(2, 3).sum(1)),
        lambda: (T([[1.0], [2]]), ramp(3)),
    ),
    # pytorch#197108
    "empty_var_mean": (lambda x: torch.var_mean(x), lambda: (T([]),)),
    # csarofeen/pytorch#1446
    "empty_broadcast_with_one": (lambda a, b: a * b + 1, lambda: (torch.ones(1, 0, 2), torch.ones(3, 1, 2))),
    # pytorch#198364
    "stride_first_operand_decides": (
        lambda a, b: (a // b, a.copysign(b), b + a),
        lambda: (ramp(3, 2).t(), ramp(2, 3) + 1),
    ),
    # variant
    "stride_overlapping_windows": (lambda w: (w * 2, w.sum(1)), lambda: (ramp(5).unfold(0, 3, 1),)),
    # variant: the sign lives in a flag, not in memory
    "stride_lazy_negation_flag": (lambda x: x + 1, lambda: (T([1 + 2j, 3 - 4j]).conj().imag,)),
    # cupy/cupy#1248
    "alias_returned_input_is_input": (lambda x: (x, x[1:], x + 1), lambda: (T([1.0, 2]),)),
    # pytorch#94777
    "inplace_after_read": (_read_then_write, lambda: (T([3.0]),)),
    # pytorch#139789
    "inplace_arguments_overlap": (_bump_then_read_other, _overlapping_pair),
    # pytorch#198280
    "inplace_own_transpose": (_write_own_transpose, lambda: (ramp(3, 3),)),
    # pytorch#113641
    "inplace_interleaved_views": (_clamp_columns, lambda: (T([[9.0, 9, 0, 5]]),)),
    # pytorch#92164
    "reduce_bf16_past_256": (
        lambda x: (x.sum(), x.mean(), x.norm(1)),
        lambda: (torch.ones(1024, dtype=bf16),),
    ),
    # pytorch#197089 (the report says CUDA eager overflows too)
    "reduce_std_extreme_scale": (lambda x: x.std(1), lambda: (T([[1e25, -1e25], [1e-25, -1e-25]]),)),
    # pytorch#161150
    "reduce_softmax_scale_overflows": (lambda x: (x * 1e30).softmax(-1), lambda: (T([1e10, 2e10]),)),
    # variant: padding lanes or a zero start value must not win
    "reduce_amax_all_negative": (
        lambda x, k: (x.amax(), k.amax()),
        lambda: (-ramp(19) - 1, T([-(2**40), -(2**41)])),
    ),
    # variant of tracel-ai/burn#5373
    "math_large_arguments": (
        lambda x: (F.softplus(x), x.tanh(), x.sigmoid(), F.gelu(x, approximate="tanh"), F.silu(x)),
        lambda: (T([200.0, -200.0]),),
    ),
    # pytorch#82784
    "rng_dropout_then_broadcast": (_mask_spread, lambda: (torch.ones(64), torch.ones(8, 64))),
    # pytorch#198333
    "rng_neighbours_independent": (_neighbours_independent, lambda: (torch.ones(128, 128),)),
    # variant: one mask read on both sides of a reduction
    "rng_one_mask_two_passes": (_mask_shared, lambda: (torch.ones(8, 256),)),
    # variant of NVIDIA/Fuser#1653: rounding to bfloat16 must not reach 1
    "rng_bf16_uniform_below_one": (
        lambda x: (torch.rand_like(x) < 1).all(),
        lambda: (torch.ones(8192, dtype=bf16),),
    ),
    # pytorch#76522 (pytorch#191142 proposes other values: compare with the installed torch)
    "grad_clamp_at_bounds": (lambda x: x.clamp(-1, 1), lambda: (G([-1.0, 0, 1, 2]),)),
    # variant
    "grad_kinks_at_zero": (
        lambda a, b, c, d: (a.abs(), b.relu(), c**0, d.norm()),
        lambda: (G([0.0]), G([0.0]), G([0.0]), G([0.0, 0])),
    ),
    # pytorch#64529 (the incoming gradient has stride 0)
    "grad_broadcast_sums_back": (
        lambda c, r, s: c * r * s,
        lambda: (G([[1.0], [2]]), G([3.0, 4, 5]), G(2.0)),
    ),
    # variant
    "grad_prod_with_zero": (lambda x: x.prod(), lambda: (G([2.0, 0, 3]),)),
}

# Fuse the function once, then make the calls in order; each must equal eager.
SEQUENCES = {
    # pytorch#194976, NVIDIA/Megatron-LM#6918
    "cache_float_argument_changes": (
        _capped_gate,
        lambda: [(T([9.0, 9]), cap) for cap in (2.0, 3.0, 4.0, 2.0)],
    ),
    # variant: these three are equal as dict keys
    "cache_true_one_one_point_zero": (lambda m, s: m + s, lambda: [(T([True]), s) for s in (True, 1, 1.0)]),
    # NVIDIA/Fuser#806
    "cache_same_shape_other_strides": (
        lambda x: x + 1,
        lambda: [(ramp(2, 2),), (ramp(2, 2).t(),), (T(7.0).expand(2, 2),)],
    ),
    # numba/numba#6093
    "cache_other_callee": (
        lambda x, act: act(x) + 1,
        lambda: [(T([-4.0]), torch.abs), (T([-4.0]), torch.relu)],
    ),
}

# Eager on the CPU raises; the fused function raises the same type of error.
RAISES = {
    # pytorch#195674
    "subtract_bool": (lambda x: 1 - (x > 2), lambda: (ramp(4),)),
    # pytorch#178013 (eager raises on the CPU only)
    "integer_division_by_zero": (lambda a, b: a // b, lambda: (T([5]), T([0]))),
    # variant
    "amax_of_nothing": (lambda x: x.amax(0), lambda: (T([]),)),
}
