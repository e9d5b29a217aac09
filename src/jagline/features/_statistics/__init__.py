"""Statistics of ids: how often an id, or a pair of ids, came in training, and the mean of its labels."""
