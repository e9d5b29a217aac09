"""Small helpers that every layer may use: errors, files, locks, messages and limits."""
