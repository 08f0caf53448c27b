"""Which sites share an observer: annotations in, one `Grouping` out. It never edits the graph."""
