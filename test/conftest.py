import gc

import pytest

import torchao_pt2e_fix

SLOW = {"backends", "project", "runner", "test_page.py"}  # They need ExecuTorch or new processes.


def pytest_itemcollected(item):
    if not SLOW.isdisjoint(item.path.parts[-2:]):
        item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # Otherwise each full collection goes through all of torch.


@pytest.fixture(autouse=True)
def leave_stock_in_place():
    yield
    torchao_pt2e_fix.uninstall()
