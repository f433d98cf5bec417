"""Torch's device-side assertion."""

import torch

assert_on_device = torch._assert_async
"""Takes a tensor of one element that must be true, and a message. The host does not wait for it."""
