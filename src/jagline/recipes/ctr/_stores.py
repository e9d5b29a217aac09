"""The user's paths as stores: raw files are packed once, through the cache."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import jagline as jl
from jagline.formats import cached
from jagline.recipes import Data, Splits, announce_held_out, held_out, joined, open_stores, say, say_progress
from jagline.recipes.ctr._features import Features, Inputs, Keep
from jagline.recipes.ctr._options import Options

FEATURES = "features"  # the folder in a run or a packed store
_HELD_OUT_SHARE = 0.1


@dataclass(frozen=True)
class ClickSplits(Splits):
    features: Features
    features_folder: Path


def open_splits(data: Data, inputs: Inputs) -> ClickSplits:
    encode = partial(encoded, skip_bad_rows=inputs.skip_bad_rows)
    packed = open_stores(data.train, "ctr")
    keep: Keep = ("train", _HELD_OUT_SHARE) if data.hold_out and not packed else None
    if data.init is not None or packed:
        folder = features_folder(packed[0].path if data.init is None else data.init.path)
        features = Features.load(folder)
        _notice_unused(inputs, folder.parent)
        train = encode(data.train, features, keep=keep)
    else:
        entry = _fitted(data.train, inputs, keep)
        folder, train = entry / FEATURES, jl.Store(entry / "rows")
        features = Features.load(folder)
    say(features.describe())
    valid = encode(data.valid, features) if data.valid else None
    if data.hold_out:
        train, valid = (
            held_out(train, _HELD_OUT_SHARE)
            if packed
            else (train, encode(data.train, features, keep=("valid", _HELD_OUT_SHARE)))
        )
        announce_held_out(train, valid, "rows")
    return ClickSplits(train, valid, encode(data.test, features) if data.test else None, features, folder)


def encoded(
    paths: Sequence[str], features: Features, *, need_label: bool = True, keep: Keep = None, skip_bad_rows: bool = False
) -> jl.Store:
    """The rows of raw files or packed stores, by these features."""
    if packed := open_stores(paths, "ctr"):
        return joined([_checked(store, features) for store in packed])

    how: dict[str, Any] = {"need_label": need_label, "keep": keep, "skip_bad_rows": skip_bad_rows or None}

    def build(folder: Path) -> None:
        features.pack(paths, folder / "rows", **how)

    settings = {"recipe": "ctr", "features": features.fingerprint} | how
    return jl.Store(cached(paths, settings, build, what=f"ctr rows of {', '.join(paths)}") / "rows")


def pack(paths: Sequence[str], out: Path, options: Options, like: Path | None) -> jl.Store:
    if like is None:
        features, store = Features.fit_and_pack(paths, options.inputs, out, overwrite=True)
    else:
        features = Features.load(features_folder(like))
        _notice_unused(options.inputs, like)
        store = features.pack(paths, out, need_label=True, skip_bad_rows=options.skip_bad_rows or None, overwrite=True)
    features.save(out / FEATURES)
    say(features.describe())
    return store


def features_folder(owner: Path) -> Path:
    if not (owner / FEATURES).is_dir():
        raise jl.JaglineError(f"{owner} has no {FEATURES} folder, so it is not a whole ctr store or run")
    return owner / FEATURES


def _notice_unused(inputs: Inputs, owner: Path) -> None:
    given = [
        name for name, value in asdict(inputs).items() if value != getattr(Inputs, name) and name != "skip_bad_rows"
    ]
    if given:
        flags = ", ".join("--" + name.replace("_", "-") for name in given)
        say(f"not used: {flags}. The columns and the vocabulary are those of {owner}")


def _checked(store: jl.Store, features: Features) -> jl.Store:
    if store.metadata["features"] != features.fingerprint:
        raise jl.JaglineError(
            f"{store.url or store.path} was packed with a vocabulary of its own, so its ids mean nothing to this "
            "model. Give the raw files instead, or pack them with --like and the training store or run"
        )
    return store


def _fitted(paths: Sequence[str], inputs: Inputs, keep: Keep) -> Path:
    def build(folder: Path) -> None:
        say_progress(f"packing {', '.join(paths)}")
        features, _ = Features.fit_and_pack(paths, inputs, folder / "rows", keep)
        features.save(folder / FEATURES)

    sources: list[str | Path] = [*paths, *([inputs.feature_index] if inputs.feature_index else [])]
    settings = {
        "recipe": "ctr",
        "inputs": asdict(replace(inputs, feature_index=None)),
        "keep": keep,
        "paths": len(paths),
    }
    return cached(sources, settings, build, what=f"ctr vocabulary and rows of {', '.join(paths)}")
