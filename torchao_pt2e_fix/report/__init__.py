"""Explain a prepared model: where rounding hurts, its groups, and the reasons for them."""

from ..sites import Site
from .measuring.advice import FloatSuggestion, WideningSuggestion
from .measuring.isolation import Cut, Suggestion
from .records import Chain, Finding, Group, Link, Loss, Noise, Weights
from .report import Report, explain

__all__ = [
    "Chain",
    "Cut",
    "Finding",
    "FloatSuggestion",
    "Group",
    "Link",
    "Loss",
    "Noise",
    "Report",
    "Site",
    "Suggestion",
    "Weights",
    "WideningSuggestion",
    "explain",
]
