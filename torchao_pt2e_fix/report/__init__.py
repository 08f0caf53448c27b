"""Explain a prepared model: its groups, the reasons for them, and their cost in precision."""

from .isolation import Cut, Suggestion
from .records import Chain, Finding, Group, Link, Loss, Site
from .report import Report, explain

__all__ = [
    "Chain",
    "Cut",
    "Finding",
    "Group",
    "Link",
    "Loss",
    "Report",
    "Site",
    "Suggestion",
    "explain",
]
