"""Fused kernels for multilingual machine translation. Start at `mnmt.losses`."""
