"""Modules that stand in for torch's."""

from fuselet.nn.embedding import VocabParallelEmbedding

__all__ = ["VocabParallelEmbedding"]
