import copy

import pytest
import torch
from torch import nn

import fuselet

LAYERS = {
    "batch": lambda: nn.BatchNorm2d(3),
    "batch_with_another_momentum": lambda: nn.BatchNorm2d(3, momentum=0.5, affine=False),
    "instance": lambda: nn.InstanceNorm2d(3, affine=True, track_running_stats=True),
}


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_running_statistics_follow_eagers(name, memory_format, device):
    """Two calls before one backward pass, as in a GAN: the second's update must not upset the first's."""
    eager = LAYERS[name]().to(device)
    fused, observed = fuselet.fuse(copy.deepcopy(eager), strict=True), []
    x = (torch.randn(4, 3, 5, 2, device=device) * 2 + 1).to(memory_format=memory_format).requires_grad_()
    for layer in (fused, eager):
        trained = layer(x).sin() + layer(x * x).sin()
        (gradient,) = torch.autograd.grad(trained.sum(), x)
        observed.append((trained, gradient, layer.state_dict(), layer.eval()(x)))
    torch.testing.assert_close(*observed, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_batch_norm_holds_to_the_second_order_beside_a_large_mean(memory_format, device):
    def derivatives(norm, x):
        y = norm(x.requires_grad_())
        (slope,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
        return y, slope, *torch.autograd.grad(slope.square().sum(), x)

    def norm(x):
        return nn.functional.batch_norm(x, None, None, training=True)

    x = (torch.randn(9, 4, 12, 12, device=device) + 100).to(memory_format=memory_format)
    got, expected = derivatives(fuselet.fuse(norm, strict=True), x.clone()), derivatives(norm, x.double())
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4, check_dtype=False)
