"""Tools built on `fit`: `verify`, `bench` and `report`. The public names are in `jagline`."""
