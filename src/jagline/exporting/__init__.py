"""A model as ONNX: traced, checked, written and run. `pipeline/_export.py` does so for a recipe's run."""
