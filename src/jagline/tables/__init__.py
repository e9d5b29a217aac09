"""Tables that cost what a batch touches: one protocol, with kernels for the CPU and for GPUs, whole or sharded."""
