"""A made-up shop with one signal that is only in its table of users, and one that is only in its table of items."""

import numpy as np
import pandas as pd

START, WEEK = pd.Timestamp("2024-01-01"), pd.Timedelta(days=7)
REGIONS, KINDS, WEEKS = 5, 4, 8


def region_of(user):
    return user % REGIONS


def kind_of(user):
    """No table tells it."""
    return user // REGIONS % KINDS


def staples(region):
    """What a region's users buy. The table of items does not tell these apart."""
    return [f"staple-{region + REGIONS * number}" for number in range(6)]


def launched(week, kind):
    """Items that sell in this week and the next."""
    return [f"{week}-{kind + KINDS * number}" for number in range(3)]


def shop(users=400, seed=0):
    """The events, users and items. Users keep joining, and the last of them, like the last items, have no events."""
    rng, rows = np.random.default_rng(seed), []
    for user in range(users):
        for week in range(max(0, user * (WEEKS + 3) // users - 2), WEEKS):
            if rng.random() < 0.7:
                novelties = launched(week, kind_of(user)) + launched(max(week - 1, 0), kind_of(user))
                basket = [*rng.choice(staples(region_of(user)), 2), *rng.choice(novelties, 2)]
                time = START + week * WEEK + pd.Timedelta(hours=int(rng.integers(1, 169)))
                rows += [(f"u{user}", str(item), time) for item in basket]
    people = [(f"u{user}", f"r{region_of(user)}", rng.integers(18, 80), f"{user}@example.com") for user in range(users)]
    items = [(item, "staple", START - WEEK) for region in range(REGIONS) for item in staples(region)]
    for week in range(WEEKS + 1):
        items += [(item, f"k{kind}", START + week * WEEK) for kind in range(KINDS) for item in launched(week, kind)]
    items = pd.DataFrame(items, columns=["item", "kind", "launch"])
    items["tags"] = ["|".join(rng.choice(list("abcde"), 2, replace=False)) for _ in range(len(items))]
    return (
        pd.DataFrame(rows, columns=["user", "item", "time"]),
        pd.DataFrame(people, columns=["user", "region", "age", "email"]),
        items,
    )
