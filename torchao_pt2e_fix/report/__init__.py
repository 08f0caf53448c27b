"""Explain a prepared model: where rounding hurts, its groups, and the reasons for them."""

from .measuring.floats import FloatSuggestion
from .measuring.isolation import Cut, Suggestion
from .records import Chain, Finding, Group, Link, Loss, Noise, Site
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
    "explain",
]
