"""Turn groups into observers: make one for each group, check them, and insert them in the graph."""
