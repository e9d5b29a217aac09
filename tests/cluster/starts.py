import re


def starts_of(run):
    """The number of workers and the first step of each start, from the run's log."""
    log = run / "logs" / "worker-0.log"
    found = re.findall(r"of (\d+) starts at step (\d+)\n", log.read_text()) if log.exists() else []
    return [(int(workers), int(step)) for workers, step in found]
