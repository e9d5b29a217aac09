"""Batches: planning, gathering and `Ragged`. Private; the public names are in `jagline`."""
