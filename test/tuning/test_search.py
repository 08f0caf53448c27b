"""Which recipes the search tries and keeps, where the score of each recipe is known."""

import math

from torchao_pt2e_fix.report.advising.remedies import Remedy, RemedyOrder
from torchao_pt2e_fix.tuning import Cost, Trial
from torchao_pt2e_fix.tuning.search import LEAST_SAVING, TrialSearch

NOISE = {op: 8 - at for at, op in enumerate("abcdefgh")}


def ranking_of(noise, prices, layers=None):
    remedies = [Remedy(frozenset((op,) for op in ops), value) for ops, value in noise.items()]
    prices = {(op,): prices.get(op, 0.1) for ops in noise for op in ops}
    return RemedyOrder(
        prices, remedies, set(prices) if layers is None else {(op,) for op in layers}
    )


def searched(score, noise=NOISE, layers=None, **prices):
    """Each op is a letter, and the target is 1. Returns the search and its best trial."""
    ranking = ranking_of(noise, prices, layers)

    def evaluate(recipe):
        narrow = len(ranking.layers - {(op,) for op in recipe})
        cost = Cost(0, len(ranking.layers), narrow, cured_weights=0)
        return Trial(list(recipe), score(set(recipe)), cost, 0, 0), "model"

    search = TrialSearch(evaluate, target=1, max_trials=100, show=lambda line: None)
    search.trial(())
    search.ranking = ranking
    search.run()
    return search, search.best[0]


def removing(amount, noise):
    return lambda ops: sum(noise[op] for op in ops) / amount


def test_cures_come_by_their_gain_for_their_price():
    assert ranking_of({"a": 9, "b": 2, "c": 1, "z": 0}, {"a": 0.6}).steps() == [
        ("b",),
        ("a",),
        ("c",),
    ]


def test_a_cure_gains_what_it_completes_and_pays_only_for_what_is_new():
    noise = {"ab": 2, "a": 2, "bc": 1, "d": 1.5, "e": 0.8, "z": 0}
    assert ranking_of(noise, {}).steps() == [("a", "b"), ("d",), ("c",), ("e",)]


def test_what_is_not_needed_is_taken_back():
    _, best = searched(lambda ops: float({"b", "f"} <= ops))
    assert best.recipe == ["b", "f"]


def test_a_dear_entry_is_swapped_for_cheaper_ones():
    noise = {"a": 100, "b": 4, "c": 4, "d": 4, "e": 1, "z": 0}
    _, best = searched(removing(12, noise), noise, a=1.5)
    assert sorted(best.recipe) == ["b", "c", "d"]


def test_no_trial_is_spent_on_a_small_saving():
    search, best = searched(
        lambda ops: float("b" in ops), **dict.fromkeys(NOISE, LEAST_SAVING / 10)
    )
    assert search.is_success(best)
    assert len(search.trials) == 2


def test_taking_back_gives_up_when_all_is_needed():
    noise = {chr(ord("a") + at): 30 - at for at in range(26)}
    search, best = searched(removing(400, noise), noise)
    assert search.is_success(best)
    assert len(search.trials) <= 10


def test_a_cure_that_harms_is_stepped_over():
    search, best = searched(lambda ops: len(ops & {"a", "d"}) / 2 - ("b" in ops))
    assert search.is_success(best)
    assert best.recipe == ["a", "d"]


def test_any_number_is_better_than_nan():
    search, best = searched(lambda ops: -5.0 if "c" in ops else math.nan)
    assert (search.is_success(best), best.score, best.recipe) == (False, -5, ["c"])


def test_a_recipe_that_leaves_no_layer_narrow_is_no_success_unless_there_are_no_layers():
    def is_reached(layers):
        search, best = searched(lambda ops: float({"a", "b"} <= ops), layers=layers)
        return search.is_success(best)

    assert [is_reached(layers) for layers in ("ab", "abc", "")] == [False, True, True]
