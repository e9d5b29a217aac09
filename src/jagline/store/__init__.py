"""Stores: folders of memory-mapped Arrow shards. Private; the public names are in `jagline`."""
