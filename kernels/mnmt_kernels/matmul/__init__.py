"""float32 matrix products on AMD's CPUs, where MKL, to which torch gives them, is slow. The reference is `addmm`."""
