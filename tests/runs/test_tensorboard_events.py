import re
import resource
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from jagline import JaglineError
from jagline.runs._trackers import EventFile


def test_a_later_file_replaces_the_steps_that_it_repeats(tmp_path):
    for steps, loss in ((range(1, 5), 1.0), (range(3, 6), 2.0)):
        events = EventFile(tmp_path / "board", steps[0])
        for step in steps:
            events.log(step, {"loss": loss, "rows": 10 * step})
        events.close()
    board = EventAccumulator(str(tmp_path / "board")).Reload()
    assert [(event.step, event.value) for event in board.Scalars("loss")] == [(1, 1), (2, 1), (3, 2), (4, 2), (5, 2)]
    assert [event.value for event in board.Scalars("rows")] == [10, 20, 30, 40, 50]


def test_a_full_disk_is_an_error_that_names_the_file(tmp_path):
    events, limits = EventFile(tmp_path, 1), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(JaglineError, match="cannot write .*tfevents.*: File too large"):
            for step in range(100):
                events.log(step, {"loss": 1.0})
        events.close()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_the_command_explains_a_full_disk(tmp_path, command, monkeypatch):
    (tmp_path / "clicks.csv").write_text("label,shop\n" + "1,a\n0,b\n" * 50)
    open_file = Path.open

    def open_events_on_a_full_disk(path, *arguments, **options):
        return open_file(Path("/dev/full") if "tfevents" in path.name else path, *arguments, **options)

    monkeypatch.setattr(Path, "open", open_events_on_a_full_disk)
    arguments = "train", "ctr", "--train", tmp_path / "clicks.csv", "--out", tmp_path / "run", "--tracker=tensorboard"
    error = command(*arguments, status=2).err
    assert re.search("cannot write .*tfevents.*: No space left on device", error) and "Traceback" not in error
