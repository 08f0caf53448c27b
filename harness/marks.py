"""pytest marks that several test files use."""

import pytest

from torchao_pt2e_fix.compat.releases import is_at_least, torchao_version

NEEDS_STOCKS_NORM_STEPS = pytest.mark.skipif(
    torchao_version().startswith("0.14."),
    reason="torchao 0.14's own fusing and switching fail on torch 2.9",
)
# Older releases fail on some of the same models in other ways.
IS_STOCK = is_at_least((0, 18))
