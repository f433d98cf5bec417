"""Cold starts: processes in which no compiler finds anything on disk."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

_SETTINGS = ("FUSELET_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "TMPDIR")


@contextmanager
def empty_caches() -> Iterator[dict[str, str]]:
    """An environment whose caches are all in one new directory, which is removed afterwards."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        yield {**os.environ, **dict.fromkeys(_SETTINGS, directory)}
