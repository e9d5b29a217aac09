"""The run folder: its settings, checkpoints, history and remote copy. Start at `_layout.py`."""
