"""Few-shot, fine-grained image recognition on the ops of `toan_kernels`."""
