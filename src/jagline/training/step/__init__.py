"""One training step: an objective, a gradient sum and an updater. Start reading at `_step.py`."""
