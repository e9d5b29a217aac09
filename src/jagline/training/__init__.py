"""`fit`, the step, evaluation and the run folder. Private; the public names are in `jagline`."""
