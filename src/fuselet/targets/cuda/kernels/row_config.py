"""Row configuration: how many threads share a row, and how much of it each holds in registers.

The row's length and dtypes alone decide that, so they alone decide the order of summation. Each config is one
kernel: within it, the team's size is a formula for the launcher.
"""

from __future__ import annotations

from fuselet.ir import ops
from fuselet.ir.sizes import Size, ceil_div
from fuselet.loops.nest import Nest
from fuselet.records import NamedTuple
from fuselet.targets.cuda.emit.clusters import CLUSTER
from fuselet.targets.cuda.emit.layout import NestLayout, natural_lanes, power_of_two
from fuselet.targets.cuda.emit.threads import BLOCK, LARGEST_BLOCK, ROOMY_BLOCK, WARP, has_clusters

LONGEST = 2**18
PIECE = 8192

# A softmax that is only reduced is quicker in pieces, one to a block, than in a cluster.
LONGEST_SOFTMAX, SOFTMAX_PIECE = 2**15, 2**14

# So many registers of a row leave enough for the rest, among the 64 that two roomy blocks allow a thread.
FEW_WORDS = 32


class RowConfig(NamedTuple):
    """Rows up to `longest` stay in registers, `held` elements to a thread, unless that is 0.

    A team is made of groups of `group` threads, in `cluster` blocks of at most `most` threads.
    """

    longest: int
    held: int
    group: int
    most: int
    cluster: int = 1


class Share(NamedTuple):
    """Of a block, `team` threads take a row. Each of them has at least `sure` elements."""

    config: RowConfig
    team: Size
    sure: int


_PIECES = RowConfig(PIECE, 0, WARP // 2, ROOMY_BLOCK)


def row_lanes(layout: NestLayout, longest: int = LONGEST) -> int:
    """A row of one axis moves in whole vectors or by element, so that all its lengths need only two kernels.

    One of several axes, such as a channel's in a batch of images, may move in half vectors too.
    """
    nest = layout.nest
    whole = min(natural_lanes(nest), longest)
    choices = (whole, whole // 2) if len(nest.reduced) > 1 and whole > 4 else (whole,)
    return next(filter(layout.fills_vectors, choices), 1)


def _clusters(layout: NestLayout) -> tuple[int, ...]:
    return (1, CLUSTER) if has_clusters(layout.features) else (1,)


def _configs(layout: NestLayout) -> list[RowConfig]:
    lanes = natural_lanes(layout.nest)
    # With one vector each, the threads of a short row write whole sectors together.
    short = RowConfig(16, max(lanes, 4), 16 // max(lanes, 4), ROOMY_BLOCK)
    # Single elements take more registers than vectors do, so a thread holds fewer of them.
    held = 32 if row_lanes(layout) > 1 else 16
    blocks = [(most, cluster) for cluster in _clusters(layout) for most in (ROOMY_BLOCK, LARGEST_BLOCK)]
    long = (RowConfig(held * most * cluster, held, WARP, most, cluster) for most, cluster in blocks)
    return [RowConfig(4, 4, 1, ROOMY_BLOCK), short, RowConfig(4096, 16, WARP // 2, ROOMY_BLOCK), *long]


def share(layout: NestLayout) -> Share:
    if layout.nest.kind == "row_pieces":
        return Share(_PIECES, BLOCK, 0)
    length, shortest = layout.count(layout.nest.reduced), 1
    for config in _configs(layout):
        if layout.shapes.at_least(config.longest, length):
            break
        shortest = config.longest + 1
    else:
        cluster = _clusters(layout)[-1]
        most = ROOMY_BLOCK if cluster > 1 else LARGEST_BLOCK
        return Share(RowConfig(LONGEST, 0, WARP, most, cluster), most, 0)
    if config.held == config.longest:
        return Share(config, 1, shortest)
    holders = layout.named("holders", ceil_div(length, config.held * config.cluster))
    first = power_of_two(holders, config.group) if config.group < WARP else WARP
    team = layout.named("team", first + (holders - 1) // config.group * config.group)
    # All the groups but one could be filled, and a team within a group is over half full.
    full = (shortest - 1) // (config.held * config.cluster * config.group)
    if config.most == LARGEST_BLOCK and kept_words(layout.nest) > 1:
        # It would spill, which is slower than reading the row again. The same team keeps the same order.
        return Share(config._replace(held=0), team, 0)
    return Share(config, team, max(config.held * full // (full + 1), config.held // 2))


def kept_words(nest: Nest) -> int:
    """The most registers that one element of a row needs from one pass to the next."""
    passes = [[nest.steps[number].args[0] for number in reductions] for reductions in nest.passes]
    passes.append([store.value for store in nest.stores] + [partial.value for partial in nest.partials])
    known: set[int] = set()
    most = 0
    for ended, wanted in enumerate(passes[:-1], 1):
        known.update(nest.needed(wanted))
        later = [number for each in passes[ended:] for number in each]
        fresh = nest.needed(later, known)
        used = {
            *later,
            *(arg for n in fresh if nest.steps[n].op is not ops.REDUCE for arg in nest.steps[n].args),
        }
        waiting = [
            n for n in fresh if nest.steps[n].op is ops.LOAD and nest.steps[n].axes & ~nest.reduced_axes
        ]
        kept = [nest.steps[number] for number in (*(used & known), *waiting)]
        most = max(most, sum(-(-step.dtype.itemsize // 4) for step in kept if step.axes & nest.reduced_axes))
    return most
