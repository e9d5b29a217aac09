"""A row's `exclude`, and its user's bad ratings, reach the encoded rows by every way in."""

import pandas as pd
import pytest
from interaction_logs import write

import jagline as jl
from jagline.interactions._lists import Lists
from jagline.pipeline._task import as_arrays

LOG = ["user,item,rating,time", "ann,a,5,1", "ann,b,1,2", "ann,c,5,3", "ann,d,4,4", "bob,e,2,1", "bob,f,5,3"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rated")
    return jl.load(jl.train("din", train=write(folder, LOG), out=folder / "run", min_rating=3, dim=4, steps=1), top=3)


def left_out(model, rows):
    scorer = model._scorer
    vocabulary = scorer.task.preprocessor.vocabulary
    batch = scorer.encode(rows)._all_rows()
    lists = scorer.task.filters.hidden(as_arrays(batch), Lists.empty(len(batch))).to_arrow().to_pylist()
    return ["".join(sorted(vocabulary.ids.take(numbers).to_pylist())) if numbers else "" for numbers in lists]


def test_exclude_and_bad_ratings_reach_the_rows(model, tmp_path):
    rows = [
        {"user": "ann", "history": ["a"], "exclude": ["c", "never"]},
        {"user": "bob", "history": ["a", "c"], "exclude": []},
        {"user": "cy", "history": ["d"], "exclude": ["a"]},
    ]
    file = write(tmp_path, ["user,history,exclude", "ann,a,c never", "bob,a c,", "cy,d,a"])
    for given in (rows, rows, pd.DataFrame(rows), file):  # the second dicts take the fast path
        assert left_out(model, given) == ["bc", "e", "a"]
        assert set(model.predict(given).unknown.values()) == {0}
    for _ in range(2):
        assert left_out(model, {"user": "ann", "history": "a"}) == left_out(model, {"user": "ann"}) == ["b"]
        assert left_out(model, {"history": "a", "exclude": "c d"}) == ["cd"]


def test_a_log_to_predict_gives_its_own_bad_ratings(model, tmp_path):
    log = write(tmp_path, ["user,item,rating,time", "ann,d,5,7", "cy,a,1,8", "ann,e,1,9"])
    assert left_out(model, log) == ["be", "a", "be"]
