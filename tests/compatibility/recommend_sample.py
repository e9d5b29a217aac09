"""Makes an archive of a `recommend` run and its export, with the lists and scores that they gave.

    PYTHONPATH=tests/support python tests/compatibility/recommend_sample.py tests/compatibility/recommend-1.tar.xz

Like the other archives, it is never made again.
"""

import contextlib
import json
import sys
import tarfile
import tempfile
from pathlib import Path

from format_samples import _forget_this_machine, _without_owner
from shop_logs import START, WEEK, shop

import jagline as jl

REQUESTS = [{"user": "u3"}, {"user": "u58"}, {"history": ["staple-1", "3-2"], "region": "r1", "exclude": ["staple-6"]}]

if __name__ == "__main__":
    with tarfile.open(sys.argv[1], "x:xz") as archive, tempfile.TemporaryDirectory() as scratch:
        with contextlib.chdir(scratch):
            events, users, items = shop(60)
            is_later = events.time > START + 7 * WEEK
            tables = {"train": events[~is_later], "later": events[is_later], "users": users, "items": items}
            for name, table in tables.items():
                table.to_csv(f"{name}.csv", index=False)
            files = {name: f"{name}.csv" for name in ("train", "users", "items")}
            run = jl.train("recommend", **files, horizon="7d", epochs=4, keep_checkpoints=1, out="run")
            jl.export(run, "export", with_histories=True)
            model = jl.load(run)
            expected = {"lists": model.predict(REQUESTS).to_pydict(), "scores": model.evaluate("later.csv")}
            assert expected["scores"]["order"] == "ranker"
            Path("expected.json").write_text(json.dumps(expected))
            _forget_this_machine(Path())
        archive.add(scratch, ".", filter=_without_owner)
