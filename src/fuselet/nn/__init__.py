"""Modules that stand in for torch's."""

from fuselet.nn.embedding import VocabParallelEmbedding
from fuselet.nn.weight_norm import remove_weight_norm, weight_norm

__all__ = ["VocabParallelEmbedding", "remove_weight_norm", "weight_norm"]
