"""From measurements to cures: what to isolate, to keep in float or to widen."""
