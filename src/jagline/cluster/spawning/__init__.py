"""Workers that jagline starts on this machine, and their supervision."""
