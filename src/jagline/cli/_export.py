"""`export`."""

from jagline.cli._shared import JsonFlag, note_inputs, show


def export(
    run: str,
    /,
    *,
    out: str | None = None,
    checkpoint: str | None = None,
    model: str | None = None,
    raw: bool = False,
    vectors: str | None = None,
    with_histories: bool = False,
    as_json: JsonFlag = False,
) -> None:
    """Write a run's model as ONNX, with its preprocessing, and check it against PyTorch.

    Args:
        run: The run folder.
        out: A new folder, or an earlier export to replace.
        checkpoint: A kept checkpoint's step, or last. By default the best model.
        model: The module:Class that the run was trained with, if it is your own.
        raw: Put the preprocessing into the ONNX graph, so that onnxruntime alone scores raw columns.
        vectors: Write each id with its vector to this .parquet file. --out may then be left out.
        with_histories: Include what the run knows of single users: their histories, so that a row may name a user
            alone, and the text of ctr's ids.
    """
    import jagline as jl

    note_inputs([run])
    if out is None:
        if vectors is None or raw or with_histories:
            raise jl.JaglineError("export needs --out, the folder to write")
        from jagline.pipeline._export import export_run

        export_run(run, None, checkpoint=checkpoint, model=model, raw=False, vectors=vectors, with_histories=False)
        show({"vectors": vectors}, as_json=as_json)
        return
    description = jl.export(
        run, out, checkpoint=checkpoint, model=model, raw=raw, vectors=vectors, with_histories=with_histories
    )
    ports = {side: {port["name"]: port["shape"] for port in description[side]} for side in ("inputs", "outputs")}
    difference = description["check"]["largest_difference"]
    show({"export": out, "step": description["step"]} | ports | {"largest_difference": difference}, as_json=as_json)
