"""The oracles and comparisons that decide whether a result is right, or no worse than before."""
