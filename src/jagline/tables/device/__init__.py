"""Row kernels that never wait for the device: in Triton for CUDA, and in plain torch operations for the rest."""
