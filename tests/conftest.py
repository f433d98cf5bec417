import pytest
import torch

from marks import needs_cuda

pytest.register_assert_rewrite("checks")


def pytest_addoption(parser):
    parser.addoption("--checkpoints", action="store_true", help="also run the tests that download models")
    parser.addoption("--large", action="store_true", help="also run the tests on over 2**31 elements")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.cuda, needs_cuda])])
def device(request):
    return request.param


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """Keeps the suite, and the processes that it starts, out of the user's cache and settings."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FUSELET_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("FUSELET_DISABLE", raising=False)
        yield


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
