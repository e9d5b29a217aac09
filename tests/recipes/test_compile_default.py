"""When a recipe is compiled."""

import pytest
import torch
from click_logs import criteo_like

from jagline.pipeline import _fit_arguments


@pytest.mark.parametrize(
    ("device", "tags", "flags", "compiled"),
    [
        ("cuda", False, [], True),
        ("cuda", False, ["--model", "ensemble"], False),
        ("cuda", False, ["--no-compile"], False),
        ("cuda", False, ["--split-tables"], False),
        ("cuda", True, [], False),
        ("cuda", True, ["--compile"], True),
        ("cpu", False, [], False),
    ],
)
def test_ctr_compiles_where_a_gpu_can_replay_its_steps(tmp_path, command, monkeypatch, device, tags, flags, compiled):
    decide, decisions = _fit_arguments.compiles, []
    monkeypatch.setattr(_fit_arguments, "has_triton", lambda device: True)
    monkeypatch.setattr(
        _fit_arguments, "compiles", lambda *given: decisions.append(decide(*given[:2], torch.device(device))) or False
    )
    log = criteo_like(tmp_path / "log.tsv", 100)
    if tags:
        log = tmp_path / "tags.csv"
        log.write_text("label,tags\n" + "1,a|b\n0,b|c|d\n" * 50)
    flags = flags if "--model" in flags else [*flags, "--model", "deepfm"]
    command("train", "ctr", "--train", log, "--out", tmp_path / "run", "--steps", 1, *flags)
    assert decisions == [compiled]
