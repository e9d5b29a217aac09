"""An HTTP service over a raw export. It needs neither jagline nor torch: pip install fastapi uvicorn onnxruntime xxhash

EXPORT=exported ORT_DISABLE_TELEMETRY=1 uvicorn serve:app --host 127.0.0.1 --port 8000
curl -i localhost:8000/score -H 'content-type: application/json' -d '[{"user": "u1", "price": 3.5}]'
curl localhost:8000/health

To serve another model, export it to the same folder. A request is scored whole by the old model or by the new one.
"""

import hashlib
import json
import os
import shutil
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import onnxruntime
import xxhash
from fastapi import FastAPI, HTTPException, Response

FOLDER = Path(os.environ["EXPORT"])
POLL_SECONDS = 0.25


class Model:
    """One export, with a count of the rows that it has scored and of their unknown ids."""

    def __init__(self) -> None:
        self.about = about = json.loads((FOLDER / "export.json").read_bytes())
        if not about.get("raw"):
            raise ValueError("the export was made without --raw")
        # The folder may be replaced at any moment. So the files are copied, and checked against this description.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as copy:
            for name in {"model.onnx", "model.onnx.data"} & about["files"].keys():
                if checksum(shutil.copy(FOLDER / name, copy)) != about["files"][name]:
                    raise ValueError(f"{name} does not match export.json")
            self.session = onnxruntime.InferenceSession(Path(copy, "model.onnx"))
        self.version = about.get("model_version", about["files"]["model.onnx"])
        self.ports = {port["name"]: port for port in about["inputs"]}
        self.id_columns = about.get("id_columns", [])
        self.run([{}])  # so that a model which cannot score never serves
        self.lock, self.rows, self.unknown = threading.Lock(), 0, np.zeros(len(self.id_columns))

    def run(self, rows: list[dict]) -> list[np.ndarray]:
        inputs = {name: column(port, [row.get(name) for row in rows]) for name, port in self.ports.items()}
        return self.session.run(None, inputs)

    def score(self, rows: list[dict]) -> tuple[list, dict[str, float]]:
        """The rows' scores, and for each column the share of them with an unknown id."""
        scores, *_, last = self.run(rows)
        unknown = last.sum(0) if self.id_columns else np.zeros(0)
        with self.lock:
            self.rows, self.unknown = self.rows + len(rows), self.unknown + unknown
        return scores.tolist(), self.shares(unknown, len(rows))

    def shares(self, unknown: np.ndarray, rows: int) -> dict[str, float]:
        return dict(zip(self.id_columns, (unknown / max(rows, 1)).tolist(), strict=True))


def checksum(path: str) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def column(port: dict, cells: list) -> np.ndarray:
    """Callers spell ids and lists as export.json says. What they leave out is missing."""
    if port["type"] == "string":
        # str() of a list, of True or of 7.0 is not how training spelt it, and would be scored as an unknown id.
        if any(type(cell) not in (str, int) for cell in cells if cell is not None):
            raise TypeError(f"{port['name']} takes a string. {port['meaning']}")
        return np.array(["" if cell is None else str(cell) for cell in cells], object)
    missing = np.full(port["shape"][1:], np.nan)
    try:
        numbers = np.array([missing if cell is None else cell for cell in cells], np.float64)
        return numbers.reshape(len(cells), *missing.shape)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{port['name']} takes numbers. {port['meaning']}") from error


def stamp() -> list:
    """Changes whenever one of the export's files does."""
    try:
        return sorted((file.inode(), file.stat().st_size, file.stat().st_ctime_ns) for file in os.scandir(FOLDER))
    except OSError:
        return []


def watch(tried: list) -> None:
    """Load each new export beside the one that is serving. One that fails is tried again when its files change."""
    global model, problem
    while True:
        time.sleep(POLL_SECONDS)
        if (now := stamp()) != tried:
            tried = now
            try:
                new = Model()
                columns.update(new.ports)
                model, problem = new, None
            except Exception as error:
                problem = f"the new export cannot be loaded, so the one before it is still serving: {error}"


first, model, problem = stamp(), Model(), None
columns = set(model.ports)  # of every model so far, since callers go on sending a column that a new model has dropped
threading.Thread(target=watch, args=[first], daemon=True).start()
app = FastAPI()


@app.post("/score")
def score(rows: list[dict], response: Response) -> list:
    serving = model  # read once, since `watch` may replace it during this request
    if unknown := set().union(*rows) - columns:
        raise HTTPException(422, f"unknown columns: {sorted(unknown)}")
    try:
        scores, shares = serving.score(rows) if rows else ([], {})
    except (TypeError, ValueError, OverflowError) as error:
        raise HTTPException(422, str(error)) from error
    response.headers.update({"Model-Version": serving.version, "Unknown-Shares": json.dumps(shares)})
    return scores


@app.get("/health")
def health() -> dict:
    """`rows` and `unknown` count from when this model began to serve."""
    serving, fault = model, problem
    with serving.lock:
        counts = {"rows": serving.rows, "unknown": serving.shares(serving.unknown, serving.rows)}
    origin = {"model_version": serving.version} | {key: serving.about.get(key) for key in ("run", "exported")}
    return {"status": "stale" if fault else "ok", "problem": fault} | origin | counts
