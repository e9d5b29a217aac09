"""What the workers of `pack`, `eval` and `predict` tell each other."""

import numpy as np
import pyarrow as pa
import pytest

from jagline import JaglineError
from jagline.cluster._team import Workers


def test_three_workers_merge_in_order_and_agree_on_the_first_error():
    class Order:
        def __init__(self, rank):
            self.ranks, self.none = np.array([rank], np.uint64), np.empty((2, 0))

        def merge(self, other):
            self.ranks = np.append(self.ranks, other.ranks)

    def job(team):
        rows = pa.record_batch({"id": ["a", "b"][: team.rank]}, pa.schema({"id": pa.string()}))
        assert [len(each) for each in team.gathered(rows)] == [0, 1, 2]
        assert team.merged(Order(team.rank)).ranks.tolist() == [0, 1, 2]
        assert (team.broadcast(team.rank + 5), team.before(10)) == (5, 10 * team.rank)
        with team.agreeing():
            if team.rank:
                raise JaglineError(f"bad row in part {team.rank}")

    with pytest.raises(JaglineError, match=r"^bad row in part 1$"):
        Workers(3).run(job)
