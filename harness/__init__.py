"""What the tests, the benchmarks and the upstream tools have in common. Not in the wheel."""
