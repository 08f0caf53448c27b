"""From groups to the graph: one observer a group, the checks and warnings, and the insertion."""
