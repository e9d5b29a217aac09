"""Makes an archive of what 0.3 added: chains of runs on their second day, their exports, and a recipe of one's own.

    PYTHONPATH=tests/support python tests/compatibility/chain_samples.py NEW.tar.xz

Like the other archives, it is never made again.
"""

import contextlib
import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from format_samples import _forget_this_machine, _without_owner
from shop_logs import START, WEEK, shop

import jagline as jl
from jagline.cli import main
from jagline.features import Features

# The first day's options. Each chain reads `NAME-DAY.csv`, and scores `NAME-asked.csv`.
CHAINS = {
    "ctr": {"join": "people.csv", "hidden": "4", "dim": 2, "members": 2, "forget_after": 1},
    "din": {"dim": 4, "hidden": "4", "forget_after": 1},
    "sasrec": {"dim": 8, "layers": 1, "forget_after": 1},
    "recommend": {"users": "users.csv", "items": "items.csv", "horizon": "7d"},
}
EXPORTS = {
    "ctr-export": ("ctr", {}),
    "ctr-raw": ("ctr", {"raw": True}),
    "din-export": ("din", {"with_histories": True}),
    "sasrec-export": ("sasrec", {"with_histories": True}),
    "recommend-export": ("recommend", {}),
}
BENCH = ["bench", "ctr", "--train", "ctr-1.csv", "--model", "deepfm", "--hidden", "4", "--steps", "2"]
MANY_IDS = 10_001  # from this many, a raw export holds a column's ids as hashes


def install_stars(site):
    """Makes the example's recipe known, by the entry point that installing it would write."""
    (info := Path(site, "stars-1.dist-info")).mkdir()
    (info / "METADATA").write_text("Name: stars\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[jagline.recipes]\nstars = stars:recipe\n")
    shutil.copy(Path(__file__).parents[2] / "examples/stars_recipe/stars.py", site)
    return str(site)


def write_files():
    rng, (events, users, items) = np.random.default_rng(0), shop(60)
    tables = {"users": users, "items": items, "people": users.drop(columns="email")}
    days = 1 + np.searchsorted([START + 6 * WEEK, START + 7 * WEEK], events.time)
    for day in (1, 2, 3):
        tables |= {f"{name}-{day}": events[days == day] for name in CHAINS}
        tables[f"ctr-{day}"] = events[days == day].assign(click=lambda rows: rng.integers(2, size=len(rows)))
    asked = tables["ctr-3"][:12]
    tables |= {"ctr-asked": asked, "din-asked": asked[["user", "item"]], "sasrec-asked": asked[["user"]][::4]}
    tables["recommend-asked"] = asked[["user"]][::4].assign(history="staple-1|5-2")
    tables["many"] = pd.DataFrame({"item": [f"i{number}" for number in range(MANY_IDS)], "click": [0, 1] * 5000 + [0]})
    tables["many-asked"] = tables["many"][::1000]
    tables["stars"] = tables["stars-asked"] = pd.DataFrame({"text": ["fine", "dull", "fine fine"], "stars": [4, 1, 5]})
    for name, table in tables.items():
        table.to_csv(f"{name}.csv", index=False)


def predictions(path):
    return jl.load(path).predict(f"{Path(path).name.partition('-')[0]}-asked.csv").to_pydict()


def third_day(name, folder):
    how = {"continue_from": f"{name}-run", "steps": 2, "device": "cpu"}
    return predictions(jl.train(name, train=f"{name}-3.csv", out=Path(folder, name), **how).path)


def encoded(folder):
    (batch,) = jl.Loader(Features.load(folder).encode("ctr-asked.csv"), 12)
    return batch["index"].tolist()


def make():
    write_files()
    for name, options in CHAINS.items():
        jl.train(name, train=f"{name}-1.csv", out="first", steps=4, **options)
        jl.train(name, train=f"{name}-2.csv", continue_from="first", steps=2, keep_checkpoints=1, out=f"{name}-run")
        shutil.rmtree("first")
    for out, (name, options) in EXPORTS.items():
        jl.export(f"{name}-run", out, **options)
    small = {"model": "deepfm", "hidden": "2", "dim": 2, "min_count": 1, "steps": 1}
    with tempfile.TemporaryDirectory() as run:
        jl.export(jl.train("ctr", train="many.csv", out=run, **small), "many-int8", raw=True, tables="int8")
    Features.fit("ctr-1.csv").save("features")
    with Path("bench.json").open("w") as file, contextlib.redirect_stdout(file):
        assert main([*BENCH, "--json"]) == 0
    jl.train("stars", train="stars.csv", out="stars-run", steps=2, min_count=1)
    scored = [*(f"{name}-run" for name in CHAINS), *EXPORTS, "many-int8", "stars-run"]
    expected = {"scores": {name: predictions(name) for name in scored}, "encoded": encoded("features")}
    with tempfile.TemporaryDirectory() as later:
        expected["next"] = {name: third_day(name, later) for name in CHAINS}
    Path("expected.json").write_text(json.dumps(expected))
    _forget_this_machine(Path())


if __name__ == "__main__":
    with tarfile.open(sys.argv[1], "x:xz") as archive, tempfile.TemporaryDirectory() as scratch:
        with contextlib.chdir(scratch), tempfile.TemporaryDirectory() as site:
            sys.path.append(install_stars(site))
            make()
        archive.add(scratch, ".", filter=_without_owner)
