"""`export`."""

from jagline.cli._printing import JsonFlag, show


def export(run: str, /, *, out: str, checkpoint: str | None = None, as_json: JsonFlag = False) -> None:
    """Write a run's model as ONNX, with its preprocessing, and check it against PyTorch.

    Args:
        run: The run folder.
        out: A new folder, or an earlier export to replace.
        checkpoint: A kept checkpoint's step, or last. By default the best model.
    """
    import jagline as jl

    description = jl.export(run, out, checkpoint=checkpoint)
    ports = {side: {port["name"]: port["shape"] for port in description[side]} for side in ("inputs", "outputs")}
    difference = description["check"]["largest_difference"]
    show({"export": out, "step": description["step"]} | ports | {"largest_difference": difference}, as_json=as_json)
