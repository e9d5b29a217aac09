"""Groups of processes: starting or joining them, watching them, and their collectives. Start at `_group.py`."""
