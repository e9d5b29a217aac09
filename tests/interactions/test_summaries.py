"""Columns that sum up a log are found, and honest ones are not, however well they foretell it."""

import numpy as np
import pandas as pd
import pytest

from jagline.interactions._summaries import Summaries


@pytest.mark.parametrize(("items", "events"), [(40, 1000), (40, 30_000), (300, 3000), (2000, 6000)])
@pytest.mark.parametrize("life", [10, 1000])
def test_sums_are_told_from_honest_columns(items, events, life):
    for rng in map(np.random.default_rng, range(3)):
        rate, price, launch = rng.lognormal(0, 1, items), rng.lognormal(0, 0.5, items), rng.uniform(-life, 90, items)
        item = rng.choice(items, events, p=rate / rate.sum())
        times = rng.uniform(launch[item].clip(0), (launch[item] + life).clip(max=100) if life < 100 else 100)
        log = pd.DataFrame({"item": item, "user": rng.integers(events // 10, size=events), "time": times})
        of_item = log.groupby("item")
        count = of_item.size()
        leaking = {"n": count, "fans": of_item.user.nunique(), "Revenue": count * price[count.index]}
        leaking |= {"rank": count.rank(ascending=False)} if events < 30 * items else {}
        leaking |= {"idle": 100 - of_item.time.max().round(1)} if life > 100 and events < 30 * items else {}
        honest = {"quality": rate, "launch": launch, "sales_price": 1 / rate, "total_weight": price, "stock": 5}
        honest |= {
            "sales_last_year": rng.poisson(rate / rate.sum() * events),
            "early": (log.time < 30).groupby(item).sum(),
        }
        table = pd.DataFrame({name: pd.Series(each, range(items)) for name, each in (leaking | honest).items()})
        judge = Summaries(*(log[name].to_numpy(np.uint64) for name in ("item", "user")), times, 30)
        keys = np.arange(items, dtype=np.uint64)
        assert [name for name in table if judge.includes(name, keys, table[name].to_numpy(float))] == list(leaking)
