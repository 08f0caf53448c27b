"""The steps of torchao's pipeline, other than `prepare`, that we replace or add."""
