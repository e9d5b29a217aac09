"""A folder of features: `features.json`, `features.safetensors` and any ids' text and side tables.

Earlier versions of the format become ordinary settings here. No other code asks for a version.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from jagline.features._encoder import Encoder
from jagline.features._joins import Join
from jagline.features._schema import Schema
from jagline.features._side_table import SideTable
from jagline.features._sparse import SPARSE_FORMATS, DenseEncoder, SparseEncoder
from jagline.features._spelling import EARLIER_SPELLING
from jagline.features._targets import TASKS, Target
from jagline.features._timestamps import TimeColumn
from jagline.features.kinds import KINDS
from jagline.features.kinds._field import from_json
from jagline.formats._chunk import column_key
from jagline.util._errors import JaglineError
from jagline.util._files import explaining_os_errors, link_or_copy, read_versioned, replacing, write_json

VERSION = 5  # which only features that need it are given, so that older code still reads the others
_BINARY_VERSION, _UNJOINED_VERSION = 3, 4
DESCRIPTION, ARRAYS, IDS = "features.json", "features.safetensors", "ids.parquet"
TABLE = "join-{}.arrow"
_KIND = "ctr-features"
_NOT_SETTINGS = ("format", "version", "schema", "edges", "scales", "hash_buckets", "fingerprint")
_NAMING_KEYS = ("name", "item", "clock", "label", "group", "weight", "time")  # whose values are columns' names
_ARRAY_NAMES = ("vocabulary", "lookup_numbers", "lookup_fields")


def fingerprint_of(encoder: Encoder, settings: Mapping[str, Any]) -> str:
    """Features of an earlier version keep their fingerprint, which their stores and runs have recorded."""
    return settings.get("earlier_fingerprint") or _digest(_described(encoder), encoder.arrays)


def save(folder: Path, encoder: Encoder, settings: dict[str, Any], ids: Path | None) -> None:
    """`settings` are JSON values that do not change how a row is encoded. The description is written last."""
    with explaining_os_errors(f"write {folder / ARRAYS}"):
        with replacing(folder / ARRAYS) as partial:
            partial.write_bytes(safetensors.numpy.save(encoder.arrays))
        if ids is None:
            (folder / IDS).unlink(missing_ok=True)
        elif ids.resolve() != (folder / IDS).resolve():
            with replacing(folder / IDS) as partial:
                partial.unlink(missing_ok=True)
                link_or_copy(ids, partial)
        for stale in folder.glob(TABLE.format("*")):
            stale.unlink()
        for number, join in enumerate(encoder.schema.joins):
            read = join.table.columns if join.table.is_encoded else join.names
            join.table.renamed({name: name for name in read}).save(folder / TABLE.format(number))
    version = _BINARY_VERSION if encoder.schema.target.is_binary else _UNJOINED_VERSION
    version = VERSION if encoder.schema.joins else version
    header = {"format": f"jagline-{_KIND}", "version": version, "fingerprint": fingerprint_of(encoder, {})}
    write_json(folder / DESCRIPTION, header | _described(encoder) | settings)


def load(folder: Path) -> tuple[Encoder, dict[str, Any]]:
    content = read_versioned(folder / DESCRIPTION, _KIND, VERSION)
    settings = {name: value for name, value in content.items() if name not in _NOT_SETTINGS}
    damaged = JaglineError(f"{DESCRIPTION} or {ARRAYS} in {folder} is missing or damaged; restore it, or train again")
    try:
        arrays = safetensors.numpy.load_file(folder / ARRAYS)
        signed = ["schema", "edges", "scales", "hash_buckets", *(["skip_bad_rows"] if content["version"] == 1 else [])]
        if _digest({name: content[name] for name in signed if name in content}, arrays) != content["fingerprint"]:
            raise damaged
        described = content["schema"]
        if content["version"] < _BINARY_VERSION:
            described = _migrated(content)
            settings |= {"earlier_fingerprint": content["fingerprint"], "kept_no_text": content["version"] == 1}
        schema, buckets = _schema(described, folder), content["hash_buckets"]
        if "lookup_numbers" in arrays and schema.format in SPARSE_FORMATS:
            return SparseEncoder(schema=schema, hash_buckets=buckets, **arrays), settings
        kind = DenseEncoder if schema.format in SPARSE_FORMATS else Encoder
        return kind(schema=schema, hash_buckets=buckets, vocabulary=arrays["vocabulary"]), settings
    except (OSError, KeyError, TypeError, ValueError, AttributeError, safetensors.SafetensorError) as error:
        raise damaged from error


def _described(encoder: Encoder) -> dict[str, Any]:
    schema, content = encoder.schema, asdict(replace(encoder.schema, joins=()))
    content["joins"] = [
        {"column": each.column, "names": each.names, "digest": each.table.digest} for each in schema.joins
    ]
    if not schema.joins:  # so that features without any keep their fingerprint
        del content["joins"]
    for part, described in zip(schema.fields, content["fields"], strict=True):
        described.pop("examples", None)  # which are users' cells
        described["kind"] = part.kind
    return {"schema": content | {"target": _described_target(schema.target)}, "hash_buckets": encoder.hash_buckets}


def _described_target(target: Target) -> dict[str, Any]:
    """Binary labels keep the form of version 3, and so their fingerprints: it gives kind and shares once for all."""
    labels = [asdict(label) | {"kind": label.kind} for label in target.labels]
    if not target.is_binary:
        return {"labels": labels}
    shared = {name: labels[0][name] for name in ("shares", "kind")}
    return {"labels": [{name: each[name] for name in each if name not in shared} for each in labels]} | shared


def _digest(described: dict[str, Any], arrays: Mapping[str, np.ndarray]) -> str:
    """It leaves out what cannot change the encoded rows: the spelling of names and numbers, and unused columns."""

    def essence(value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            is_number = value.get("kind") in ("numeric", "regression")
            kept = () if key == "ignored" else (name for name in value if not (is_number and name == "point"))
            return {name: essence(value[name], name) for name in kept}
        if isinstance(value, (list, tuple)):
            return list(map(essence, value))
        return column_key(value) if key in _NAMING_KEYS and isinstance(value, str) else value

    digest = hashlib.sha256(json.dumps(essence(described), sort_keys=True).encode())
    for array in (arrays[name] for name in _ARRAY_NAMES if name in arrays):
        digest.update(len(array).to_bytes(8, "little"))
        digest.update(array.data)
    return digest.hexdigest()[:32]


def _schema(content: dict[str, Any], folder: Path) -> Schema:
    for each in content["fields"]:
        if each["kind"] not in KINDS:
            raise JaglineError(f"{folder} has a column of the kind {each['kind']!r}; import the code that defines it")
    labels = [content["target"] | each for each in content["target"]["labels"]]
    return replace(
        from_json(Schema, content),
        fields=tuple(from_json(KINDS[each["kind"]], each) for each in content["fields"]),
        target=Target(labels=tuple(from_json(TASKS[each["kind"]], each) for each in labels)),
        time=content["time"] and TimeColumn.from_json(content["time"]),
        joins=tuple(_join(each, folder / TABLE.format(number)) for number, each in enumerate(content.get("joins", ()))),
    )


def _join(content: dict[str, Any], file: Path) -> Join:
    if (table := SideTable.load(file)).digest != content["digest"]:
        raise JaglineError(f"{file} is not the table of the {DESCRIPTION} beside it; restore it, or train again")
    return Join(column=content["column"], names=content["names"], table=table)


def _migrated(content: dict[str, Any]) -> dict[str, Any]:
    """The schema of version 1 or 2, with the settings under which every cell is read as it was then."""
    old, is_first = content["schema"], content["version"] == 1
    spelling = asdict(EARLIER_SPELLING) | ({"unicode_form": "NFD", "printed": "none"} if is_first else {})
    edges, (mean, deviation) = iter(content["edges"]), content.get("scales") or ([], [])
    migrated: list[dict[str, Any]] = []
    for each in old["fields"]:
        own = {"lower_case": each["booleans"], "whole_numbers": not is_first or each["integer_codes"]}
        field = each | {"spelling": spelling | own, "format": {"pattern": each.get("time_format"), "unit": None}}
        field["float_type"] = "float64" if is_first else "float32"
        if each["kind"] in ("numeric", "time", "hour", "weekday"):
            field["edges"] = next(edges)
        elif each["kind"] == "vector":
            field |= {"mean": mean[: (width := each["width"])], "deviation": deviation[:width]}
            mean, deviation = mean[width:], deviation[width:]
        elif migrated and migrated[-1]["name"] == each["name"]:
            field["kind"] = "number-id"
        migrated.append(field)
    time = {"name": old.get("time"), "format": {"pattern": old.get("time_format"), "unit": None}, "clock": None}
    return old | {
        "fields": migrated,
        "target": {"kind": "binary", "labels": old.get("labels") or [{"name": old["label"]}], "shares": not is_first},
        "group_spelling": spelling | {"whole_numbers": not (is_first and old["format"] in SPARSE_FORMATS)},
        "time": time["name"] and time,
    }
