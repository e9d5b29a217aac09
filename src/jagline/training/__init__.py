"""`fit` and its loop. Private; the public names are in `jagline`."""
