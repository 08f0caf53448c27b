"""Which recipes the search tries and keeps, where the score of each recipe is known."""

import math

from torchao_pt2e_fix.tuning import Cost, Trial
from torchao_pt2e_fix.tuning.ranking import Ranking
from torchao_pt2e_fix.tuning.search import Search

OPS = "abcdefgh"


def searched(score, layers=OPS):
    """The ops are ranked in the alphabet's order, and the target is 1."""

    def evaluate(recipe):
        narrow = len(set(layers) - set(recipe))
        cost = Cost(0, len(layers), narrow, cured_weights=len(layers) - narrow)
        return Trial(list(recipe), score(set(recipe)), cost, 0, 0), None

    search = Search(evaluate, target=1, max_trials=100, show=lambda line: None)
    search.passes(())
    reason = search.run(Ranking([(op,) for op in OPS[:-1]], dict.fromkeys(layers, 1)))
    return search.result(1, "keep_float", reason)


def test_what_is_not_needed_is_taken_back():
    result = searched(lambda ops: float({"b", "f"} <= ops))
    assert result.reached and result.recipe == ["b", "f"]


def test_a_cure_that_harms_is_stepped_over():
    result = searched(lambda ops: len(ops & {"a", "d"}) / 2 - ("b" in ops))
    assert result.reached and result.recipe == ["a", "d"]


def test_any_number_is_better_than_nan():
    result = searched(lambda ops: -5.0 if "c" in ops else math.nan)
    assert (result.reached, result.score, result.recipe) == (False, -5, ["c"])


def test_a_recipe_that_leaves_no_layer_narrow_is_no_success_unless_there_are_no_layers():
    def score(ops):
        return float({"a", "b"} <= ops)

    assert not searched(score, layers="ab").reached
    assert searched(score, layers="abc").reached and searched(score, layers="").reached
