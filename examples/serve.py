"""An HTTP service over a raw export, which needs neither jagline nor torch: pip install fastapi uvicorn onnxruntime

EXPORT=exported ORT_DISABLE_TELEMETRY=1 uvicorn serve:app --host 127.0.0.1 --port 8000
curl localhost:8000/score -H 'content-type: application/json' -d '[{"user": "u1", "price": 3.5}]'
"""

import json
import os
from pathlib import Path

import numpy as np
import onnxruntime
from fastapi import FastAPI, HTTPException

folder = Path(os.environ["EXPORT"])
ports = json.loads((folder / "export.json").read_text())["inputs"]
session = onnxruntime.InferenceSession(folder / "model.onnx")
app = FastAPI()


def column(port: dict, cells: list) -> np.ndarray:
    """Callers spell ids and lists as export.json says. What they leave out is missing."""
    if port["type"] == "string":
        # str() of a list, of True or of 7.0 is not how training spelt it, and would be scored as an unknown id.
        if any(type(cell) not in (str, int) for cell in cells if cell is not None):
            raise TypeError(f"{port['name']} takes a string. {port['meaning']}")
        return np.array(["" if cell is None else str(cell) for cell in cells], object)
    missing = np.full(port["shape"][1:], np.nan)
    numbers = np.array([missing if cell is None else cell for cell in cells], np.float64)
    return numbers.reshape(len(cells), *missing.shape)


@app.post("/score")
def score(rows: list[dict]) -> list:
    if unknown := set().union(*rows) - {port["name"] for port in ports}:
        raise HTTPException(422, f"unknown columns: {sorted(unknown)}")
    try:
        inputs = {port["name"]: column(port, [row.get(port["name"]) for row in rows]) for port in ports}
    except (TypeError, ValueError) as error:
        raise HTTPException(422, str(error)) from error
    return session.run(None, inputs)[0].tolist() if rows else []
