"""The libraries that carry a group's collectives."""
