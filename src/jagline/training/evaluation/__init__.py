"""Running a model over a whole set, and scoring its outputs."""
