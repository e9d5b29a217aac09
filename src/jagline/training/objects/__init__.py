"""The user's objects beyond their weights: the attributes, closures and globals that their code can reach.

`_reach.py` finds these values. `_watch.py` notices and undoes their changes, and `_saved.py` puts them in checkpoints
and sends them to workers. A rerun compares them too.
"""
