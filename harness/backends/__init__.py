"""The shipped quantizers, and the lowerings that run without a device or an SDK."""
