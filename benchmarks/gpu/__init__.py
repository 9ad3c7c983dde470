"""Tools for the Triton kernels: the GPU report, the tuner, and the compiler's figures."""
