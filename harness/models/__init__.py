"""The models that tests and benchmarks quantize: small, random and pretrained ones."""
