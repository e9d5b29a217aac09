"""How well `sasrec` or `din --top` foresees what people take in a log's last days, beside two counted rankings.

    python benchmarks/next_days.py transactions.parquet CustomerID StockCode InvoiceDate 14 sasrec --epochs 2

The model is trained on all that came before those days, with the options after the recipe's name. Each user who is
active in them, new ones too, gets ten items, and the items that they then take are the relevant ones.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import jagline as jl
from jagline.cli import main as command

DISCOUNTS = 1 / np.log2(np.arange(2, 12))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("log", "user", "item", "time", "days", "recipe"):
        parser.add_argument(name)
    parser.add_argument("options", nargs=argparse.REMAINDER)
    given = parser.parse_args()
    log = (pd.read_parquet if given.log.endswith("parquet") else pd.read_csv)(given.log)
    log = log[[given.user, given.item, given.time]].dropna().set_axis(["user", "item", "time"], axis=1)
    log = log.astype({"user": str, "item": str}).assign(time=pd.to_datetime(log["time"], unit="s"))
    is_past = log["time"] <= log["time"].max() - pd.Timedelta(days=float(given.days))
    past, truth = log[is_past], log[~is_past].groupby("user")["item"].agg(set)

    with tempfile.TemporaryDirectory() as folder:
        past.to_parquet(file := Path(folder, "past.parquet"), index=False)
        assert command(["train", given.recipe, "--train", str(file), "--out", f"{folder}/run", *given.options]) == 0
        top = jl.load(f"{folder}/run", top=10).predict(pd.DataFrame({"user": truth.index})).to_pandas()
    popular = past.drop_duplicates(["user", "item"])["item"].value_counts().index[:10].tolist()
    own = past.groupby("user")["item"].agg(lambda items: items.value_counts().index[:10].tolist())
    rankings = {
        given.recipe: top.groupby("user")["item"].agg(list),
        "own commonest items": {user: list(dict.fromkeys(own.get(user, []) + popular))[:10] for user in truth.index},
        "popularity": dict.fromkeys(truth.index, popular),
    }
    is_new = ~truth.index.isin(past["user"])
    print(f"{len(truth):,} users, {is_new.sum():,} of them new; NDCG@10 of all, and of the new ones")
    for name, lists in rankings.items():
        gains = [np.isin(lists[user], list(items)) @ DISCOUNTS for user, items in truth.items()]
        scores = np.array(gains) / DISCOUNTS.cumsum()[truth.map(len).clip(upper=10) - 1]
        print(f"{name:20} {scores.mean():.3f}  {scores[is_new].mean():.3f}")


if __name__ == "__main__":
    main()
