"""A user's own model as ONNX: traced as it is from an example batch, with `Ragged` as values and offsets."""
