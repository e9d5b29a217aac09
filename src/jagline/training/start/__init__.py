"""Deciding where a call to `fit` starts: afresh, from its own checkpoint, or from an earlier run."""
