from miners import built, emulated_cuda, miner  # noqa: F401
