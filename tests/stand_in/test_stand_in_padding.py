"""Padded ragged batches under the stand-in device's imitation of CUDA graphs."""

from padding_checks import PaddingChecks


class TestPadding(PaddingChecks):
    pass
