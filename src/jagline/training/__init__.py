"""`fit` and its loop. Start at `_fit.py`, then `_loop.py` and `step/_step.py`. The public names are in `jagline`."""
