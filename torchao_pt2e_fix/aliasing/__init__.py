"""Which tensors of a graph share memory, and who sees each in-place write. It only reads."""
