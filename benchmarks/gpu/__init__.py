"""Tools for the GPU kernels: the GPU report, and the compiler's figures."""
