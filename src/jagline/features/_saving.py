"""A folder of features: `features.json`, `features.safetensors` and, with a vocabulary, `ids.parquet`."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from jagline.features._encoder import Encoder
from jagline.features._feature_index import FieldLookup
from jagline.features._schema import VERSION, Schema
from jagline.util._errors import JaglineError
from jagline.util._files import explaining_os_errors, link_or_copy, read_versioned, replacing, write_json

DESCRIPTION, ARRAYS, IDS = "features.json", "features.safetensors", "ids.parquet"
_KIND = "ctr-features"


def fingerprint_of(encoder: Encoder, settings: dict[str, Any]) -> str:
    described = _described(encoder, encoder.schema.essence())
    if encoder.schema.version == 1:
        described["skip_bad_rows"] = settings["skip_bad_rows"]
    digest = hashlib.sha256(json.dumps(described, sort_keys=True).encode())
    for array in _arrays(encoder).values():
        digest.update(len(array).to_bytes(8, "little"))
        digest.update(array.data)
    return digest.hexdigest()[:32]


def save(folder: Path, encoder: Encoder, settings: dict[str, Any], ids: Path | None) -> None:
    """`settings` are JSON values that do not change how a row is encoded. The description is written last."""
    with explaining_os_errors(f"write {folder / ARRAYS}"):
        with replacing(folder / ARRAYS) as partial:
            partial.write_bytes(safetensors.numpy.save(_arrays(encoder)))
        if ids is None:
            (folder / IDS).unlink(missing_ok=True)
        elif ids.resolve() != (folder / IDS).resolve():
            with replacing(folder / IDS) as partial:
                partial.unlink(missing_ok=True)
                link_or_copy(ids, partial)
    header = {"format": f"jagline-{_KIND}", "version": encoder.schema.version}
    content = _described(encoder, encoder.schema) | {"fingerprint": fingerprint_of(encoder, settings)}
    write_json(folder / DESCRIPTION, header | content | settings)


def load(folder: Path, setting_names: tuple[str, ...]) -> tuple[Encoder, dict[str, Any]]:
    content = read_versioned(folder / DESCRIPTION, _KIND, VERSION)
    damaged = f"{DESCRIPTION} or {ARRAYS} in {folder} is missing or damaged; restore it, or train again"
    settings = {name: content[name] for name in setting_names if name in content}
    try:
        arrays = safetensors.numpy.load_file(folder / ARRAYS)
        encoder = Encoder(
            schema=Schema.from_json(content["schema"]),
            edges=content["edges"],
            vocabulary=arrays["vocabulary"],
            hash_buckets=content["hash_buckets"],
            lookup=FieldLookup(arrays["lookup_numbers"], arrays["lookup_fields"]),
            scales=content.get("scales", []),
        )
        if fingerprint_of(encoder, settings) == content["fingerprint"]:
            return encoder, settings
    except (OSError, KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise JaglineError(damaged) from error
    raise JaglineError(damaged)


def _described(encoder: Encoder, schema: Schema) -> dict[str, Any]:
    described = {"schema": schema.as_json(), "edges": encoder.edges, "hash_buckets": encoder.hash_buckets}
    return described | ({"scales": encoder.scales} if encoder.scales else {})


def _arrays(encoder: Encoder) -> dict[str, np.ndarray]:
    lookup = encoder.lookup
    return {"vocabulary": encoder.vocabulary, "lookup_numbers": lookup.numbers, "lookup_fields": lookup.fields}
