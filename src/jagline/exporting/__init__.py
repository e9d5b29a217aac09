"""Exports: a run as an ONNX model, written, checked and run."""
