"""Numba kernels for training on a CPU. Layers call them through `pomona.ops.dispatch`."""
