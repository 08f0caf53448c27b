import gc

import pytest

import torchao_pt2e_fix


def pytest_collection_finish():
    gc.freeze()  # Otherwise each full collection goes through all of torch.


@pytest.fixture(autouse=True)
def leave_stock_in_place():
    yield
    torchao_pt2e_fix.uninstall()
