"""What torch's functions mean, as graphs: one module for each family of ops.

A rule gets a `Call` and the function's own arguments, with tensors as `Traced` and symbolic numbers as
polynomials or reals. It raises `Unsupported`, before any write, for whatever it cannot do exactly as eager
does or that eager might refuse; torch then gives its own answer or its own error.
"""

from fuselet.capture.rules.call import RuleContext, apply
from fuselet.capture.rules.lookup import find
from fuselet.capture.rules.registry import Rule

__all__ = ["Rule", "RuleContext", "apply", "find"]
