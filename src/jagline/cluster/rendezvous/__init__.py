"""Joining processes that a launcher, Ray or the user started."""
