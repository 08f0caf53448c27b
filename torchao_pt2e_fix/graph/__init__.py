"""What every step asks of a graph: aliases, constants, an index, and ways to edit it."""
