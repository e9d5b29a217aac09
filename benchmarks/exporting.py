"""What a raw export of many ids takes to write and to serve, for each id. This needs Linux and 3 GB of memory.

Each figure is the difference from a run of few ids, so that Python's and the libraries' own memory is left out.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from _page import options, publish

import jagline as jl

FEW, MANY = 1000, 10_000_000
SERVE = """
import numpy, onnxruntime
session = onnxruntime.InferenceSession("{0}/model.onnx")
session.run(None, dict.fromkeys(["user", "item"], numpy.array(["u1"], object)))
"""
PEAK = """
print(next(int(line.split()[1]) << 10 for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def train(folder: Path, ids: int) -> Path:
    rng = np.random.default_rng(0)
    digits = pa.array(rng.integers(1 << 60, size=ids // 2)).cast(pa.string())
    columns = {name: pc.binary_join_element_wise(name[0], digits, "") for name in ("user", "item")}
    pq.write_table(pa.table(columns | {"click": rng.integers(2, size=ids // 2)}), log := folder / f"{ids}.parquet")
    settings = {"steps": 3, "min_count": 1, "no_statistics": True, "optimizer": "rowwise-adagrad", "dim": 16}
    return jl.train("ctr", train=log, out=folder / str(ids), model="deepfm", **settings).path


def peak_bytes(code: str) -> int:
    """Of a fresh process that runs the code, with the pages of files that it has mapped."""
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
    return int(
        subprocess.run([sys.executable, "-c", code + PEAK], env=environment, check=True, capture_output=True).stdout
    )


def sizes(run: Path, tables: str) -> np.ndarray:
    out = run.with_suffix(".export")
    writing = peak_bytes(f"import jagline; jagline.export({str(run)!r}, {str(out)!r}, raw=True, tables={tables!r})")
    files = [(out / name).stat().st_size for name in ("encoded.onnx", "model.onnx")]
    return np.array([*files, writing, peak_bytes(SERVE.format(out))])


def main() -> None:
    chosen = options(__doc__, rounds=1).parse_args()
    with tempfile.TemporaryDirectory() as name:
        few, many = (train(Path(name), ids) for ids in (FEW, MANY))
        found = {tables: (sizes(many, tables) - sizes(few, tables)) / (MANY - FEW) for tables in ("float32", "int8")}
    rows = [(f"`{tables}`", *(f"{size:.0f}" for size in own)) for tables, own in found.items()]
    header = ("`--tables`", "Weights", "`model.onnx`", "Peak memory to export", "Peak memory to load and serve")
    publish("exporting", header, rows, write=chosen.write)


if __name__ == "__main__":
    main()
