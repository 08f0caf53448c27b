"""The rules of releases 0.4 to 0.7, whose states have no record. This folder no longer grows.

    layouts.py        where each of them put the observers, for `Options(layout="0.6")` and the like
    trial_bounds.py   0.6's test of what may share with a fused clip
    refusing.py       tells whether such a state had its observers where the model has
    scales.py         reads the per-tensor scales in a converted state, as 0.5 to 0.7 saved them

It is imported only for such a state, and for a release's name in `Options.layout`.
"""
