import gc

import pytest
import torch

import torchao_pt2e_fix
from harness.backends.pattern_cache import patterns_cached

SLOW = {"backends", "project", "runner", "test_page.py"}  # They need ExecuTorch or new processes.


def pytest_itemcollected(item):
    if not SLOW.isdisjoint(item.path.parts[-2:]):
        item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True, scope="module")
def short_collections():
    """Otherwise each full collection goes through all of torch, and what tests have imported."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True, scope="session")
def cached_patterns():
    with patterns_cached():
        yield


@pytest.fixture
def without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(autouse=True)
def leave_stock_in_place():
    yield
    torchao_pt2e_fix.uninstall()
