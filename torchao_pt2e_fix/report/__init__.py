"""Explain a prepared model: where quantizing hurts, which tensors share an observer, and why."""

from ..sites import Site
from .advising.advice import FloatSuggestion, WideningSuggestion
from .advising.isolation import Cut, Suggestion
from .records import Chain, Finding, Group, Link, Loss, Noise, Weights
from .report import Report, explain
from .sums import Share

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
    "Share",
    "Site",
    "Suggestion",
    "Weights",
    "WideningSuggestion",
    "explain",
]
