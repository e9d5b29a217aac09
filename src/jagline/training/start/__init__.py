"""From a call of `fit` to running workers: the checkpoint to start from, and the processes."""
