"""From measurements to remedies: what to isolate, to keep in float or to widen."""
