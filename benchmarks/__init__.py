"""The race: Sash and its peers, in turn, on one machine. Run it with `make bench`."""
