"""Tools built on `fit`. Private; the public names are in `jagline`."""
