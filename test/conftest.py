import pytest

import torchao_pt2e_fix


@pytest.fixture(autouse=True)
def leave_stock_in_place():
    yield
    torchao_pt2e_fix.uninstall()
