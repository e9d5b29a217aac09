"""Every kind of model exports, and training exports on several workers."""

import pytest
import scored_runs
from click_logs import libffm_like
from scored_runs import assert_same, bertsum, ctr, din, images, narrative, onnx_outputs, texts

import jagline as jl

pytestmark = pytest.mark.long


def libffm(folder, *options):
    file = libffm_like(folder / "clicks.txt", 200)
    run = scored_runs.train("ctr", file, folder / "run", "--hidden", 8, "--dim", 4, *options)
    return scored_runs.Case(run, [{"line": line} for line in file.read_text().splitlines()], file, [])


def libsvm(folder, *options):
    file = folder / "clicks.txt"
    file.write_text("".join(f"{row % 2} {row % 7}:0.5 {7 + row % 4}:3 {20 + row % 2}:1\n" for row in range(60)))
    run = scored_runs.train("ctr", file, folder / "run", "--hidden", 8, "--dim", 4, *options)
    return scored_runs.Case(run, [{"line": line} for line in file.read_text().splitlines()], file, [])


VARIANTS = [
    *((ctr, f"--model {name}", {"tags": False}) for name in ("wide", "deep", "widedeep", "deepfm", "dcnv2")),
    *((libffm, f"--model {name}", {}) for name in ("wide", "deep", "widedeep", "deepfm", "dcnv2")),
    *((libffm, f"--model deep --pooling {how}", {}) for how in ("sum", "mean", "max", "attention")),
    (libffm, "--model widedeep --pooling attention --field-embeddings --combine learned --ignore-values", {}),
    (ctr, "--model deep --pooling max --field-embeddings --hash-buckets 50 --dropout 0.1", {"tags": False}),
    (libsvm, "--model deepfm", {}),
    (din, "--activation dice --attention unnormalised", {}),
    (din, "--activation sigmoid --no-recency --no-product --no-item-bias --max-history 4", {"categories": False}),
    (din, "--model base", {}),
    (din, "--model base --attention unnormalised --activation dice", {"categories": False}),
    (din, "--workers 2 --split-tables", {}),
    (bertsum, "--head transformer --cues position", {}),
    (bertsum, "--head lstm --head-layers 2 --pooling marker --cues none --segments none", {}),
    (bertsum, "--head lstm --freeze", {"kind": "roberta"}),
    (bertsum, "--pooling marker", {"kind": "xlnet"}),
    (texts, "--pooling last", {}),
    *((images, f"--model {name}", {}) for name in ("vgg16", "resnet32")),
    (images, "--model resnet50 --size 66", {}),
    (narrative, "--freeze", {"kind": "roberta"}),
    (narrative, "--task sentiment --layers 0", {}),
]


@pytest.mark.parametrize(
    ("make", "options", "data"), VARIANTS, ids=[f"{make.__name__} {options}" for make, options, _ in VARIANTS]
)
def test_every_variant_exports(make, options, data, tmp_path):
    run, rows, file, _ = make(tmp_path, *options.split(), **data)
    jl.export(run, tmp_path / "out")
    model, served = jl.load(run), jl.load(tmp_path / "out")
    for some in (rows, rows[:1], rows[2:3]):
        assert_same(served(some), model(some), 1e-4)
    assert_same(served(rows), model(file), 1e-4)
    assert all(len(output) for output in onnx_outputs(tmp_path / "out", served.inputs(rows)).values())


def test_large_weights_go_to_a_file_of_their_own(tmp_path, monkeypatch):
    monkeypatch.setattr("jagline.exporting._one_file.LARGEST_IN_ONE_FILE", 1000)
    run, rows, *_ = ctr(tmp_path, "--hash-buckets", 10_000)
    for _ in range(2):
        jl.export(run, tmp_path / "out")
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    assert (moved / "model.onnx.data").stat().st_size > 10_000 * 4 * 4 > (moved / "model.onnx").stat().st_size
    assert_same(jl.load(moved)(rows), jl.load(run)(rows), 1e-4)


def test_exporting_on_two_workers_leaves_the_training_as_it_was(tmp_path):
    job, runs = ["--workers", 2, "--split-tables", "--checkpoint-every", 4, "--dropout", 0.2], []
    for extra in ([], ["--export"]):
        (folder := tmp_path / str(len(extra))).mkdir()
        run, rows, file, _ = ctr(folder, *job, *extra)
        runs.append(jl.load(run, checkpoint="last")(rows))
    assert runs[0] == runs[1]
    served = jl.load(run / "exports" / "step-000000004", workers=2, batch_size=2)
    assert_same(served(file), jl.load(run, checkpoint=4)(rows), 1e-4)


def test_a_link_run_says_why_it_is_not_exported(tmp_path):
    with pytest.raises(jl.JaglineError, match="trained on links, so it has no labels to predict"):
        jl.export(narrative(tmp_path, "--task", "link").run, tmp_path / "out")
    assert not (tmp_path / "out").exists()
