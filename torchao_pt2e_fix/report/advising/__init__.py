"""Turn measurements into advice: which ops to isolate, to keep in float or to widen."""
