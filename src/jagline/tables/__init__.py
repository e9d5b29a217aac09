"""Embedding tables whose cost follows the batch, on a CPU or a GPU, whole or split. Start at `_protocols.py`."""
