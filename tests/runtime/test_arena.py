"""The arena in which a recording places its temporaries."""

import torch

from fuselet.runtime.arena import Arena


def test_a_place_is_reused_only_once_its_views_are_gone(device):
    arena = Arena(4096, torch.device(device))
    view = arena.take((4, 8), (8, 1), torch.float32)[1:]
    start, alias = view.data_ptr() - 32, arena.untracked(view)
    assert alias.data_ptr() == view.data_ptr()
    second = arena.take((3,), (1,), torch.int64)
    assert second.data_ptr() == start + 256
    del view
    assert arena.take((64,), (1,), torch.float32).data_ptr() == start
    assert arena.take((65,), (1,), torch.float32).data_ptr() == start + 512


def test_it_tells_how_large_it_must_be(device):
    arena = Arena(256, torch.device(device))
    tensors = [arena.take((100,), (1,), torch.float32).fill_(n) for n in range(3)]
    assert [int(x.sum()) for x in tensors] == [0, 100, 200]
    assert arena.needed == 3 * 512
