"""Decide which sites share an observer. Annotations go in, and one `Grouping` comes out.

Nothing here edits the graph. docs/sharing.md has the rules.
"""
