"""Groups of workers: starting them, watching them, and what they exchange. Private."""
