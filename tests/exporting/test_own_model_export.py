"""`jl.export` of a user's own model, run by onnxruntime on batches that the export never saw."""

import builtins
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import jagline as jl

LENGTHS = [[1], [0], [0, 0], [4, 0, 17, 1, 0, 0, 9, 2, 3, 30, 0]]


class Bag(nn.Module):
    """The README's model."""

    def __init__(self, *, split=False):
        super().__init__()
        self.items, self.head = jl.Embedding(1000, 16, split=split), nn.Linear(16, 1)

    def forward(self, batch):
        return self.head(self.items.sum(batch["history"]))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def batch_of(lengths):
    history = jl.Ragged.from_lengths(torch.randint(1000, (sum(lengths),)), lengths)
    inner = torch.randint(4, (sum(lengths),))
    return {
        "label": torch.rand(len(lengths)),
        "title": ["text"] * len(lengths),
        "history": history,
        "weights": history.with_values(torch.randn(sum(lengths))),
        "baskets": history.with_values(jl.Ragged.from_lengths(torch.randint(1000, (int(inner.sum()),)), inner)),
        "embedding": torch.randint(1000, (len(lengths),)),  # also the tracer's name for a lookup's result
    }


def arrays(columns):
    """By the names that the manual gives them."""
    found = {}
    for name, column in columns.items():
        if isinstance(column, jl.Ragged):
            found[f"{name}_offsets"], column = column.offsets.numpy(), column.values
            if isinstance(column, jl.Ragged):
                found[f"{name}_offsets_2"], column = column.offsets.numpy(), column.values
            name = f"{name}_values"
        if isinstance(column, torch.Tensor):
            found[name] = column.detach().numpy()
    return found


def assert_agrees(folder, batch, wanted, atol=1e-5):
    session = onnxruntime.InferenceSession(str(folder / "model.onnx"))
    given, wanted = arrays(batch), arrays(wanted)
    results = session.run(None, {port.name: given[port.name] for port in session.get_inputs()})
    found = dict(zip((port.name for port in session.get_outputs()), results, strict=True))
    assert found.keys() == wanted.keys()
    for name in wanted:
        np.testing.assert_allclose(found[name], wanted[name], atol=atol, rtol=1e-5, err_msg=name, strict=True)


def shapes(ports):
    return {port["name"]: port["shape"] for port in ports}


@pytest.fixture(scope="module")
def readme(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("readme"), Bag()
    store = jl.write(folder / "clicks", ({"history": list(range(i % 9)), "label": i % 9 > 4} for i in range(200)))
    run = jl.fit(model, nn.BCEWithLogitsLoss(), store, out=folder / "run", optimizer=torch.optim.Adagrad, batch_size=64)
    described = jl.export(model, folder / "export", example=next(iter(jl.Loader(store, batch_size=16))))
    return model, run, folder / "export", described


def test_the_readmes_model_agrees_at_other_sizes(readme):
    model, _, folder, described = readme
    assert shapes(described["inputs"]) == {"history_values": ["history_entries"], "history_offsets": ["rows + 1"]}
    assert shapes(described["outputs"]) == {"output": ["rows", 1]}
    for lengths in [*LENGTHS, [300] * 500]:  # enough additions to each row for onnxruntime's threads to share them
        batch = batch_of(lengths)
        assert_agrees(folder, batch, {"output": model(batch)})


def test_the_folder_is_described_and_inspected_but_not_scored(readme, command, tmp_path):
    _, _, folder, described = readme
    assert sorted(path.name for path in folder.iterdir()) == ["export.json", "model.onnx"]
    assert described == json.loads((folder / "export.json").read_text())
    assert (described["format"], described["version"], [*described["files"]]) == ("jagline-export", 1, ["model.onnx"])
    assert described["check"]["largest_difference"] < 1e-5
    assert {"rows": 1, "history_entries": 0} in described["check"]["sizes"]
    assert __file__.encode() not in (folder / "model.onnx").read_bytes()
    origin = {"model_version": described["files"]["model.onnx"], "exported": described["exported"]}
    assert (
        command("inspect", folder, "--json").json == {"kind": "export", "version": 1, "checksums": "verified"} | origin
    )
    with pytest.raises(jl.JaglineError, match=r"no recipe.*onnxruntime.InferenceSession"):
        jl.load(folder)
    for words in (["eval", folder], ["predict", folder, "rows.csv", "--out", tmp_path / "scores.csv"]):
        assert "no recipe" in command(*words, status=2).err


def test_a_run_without_a_recipe_is_told_to_export_the_model(readme, tmp_path):
    with pytest.raises(jl.JaglineError, match=r"load_weights.*jl.export\(model, out, example=batch\)"):
        jl.export(run=readme[1], out=tmp_path / "export")


def lookups(model, batch):
    table, history, weights = model.items, batch["history"], batch["weights"]
    return {
        "dense": table(batch["embedding"]),
        "padded": table(history.padded()),
        "ragged": table(history),
        "nested": table(batch["baskets"]),
        "weighted": table.sum(history, weights),
        "learnt": table.sum(history, model.head(table(history.values))[:, 0]),
        "grouped": table.sum_by(history.values, history.row_ids, len(history), weights.values),
        "fixed": table.sum_by(history.values, history.values % 3, 3),
    }


def operations(model, batch):
    vectors = model.items(batch["history"])
    return {
        **{how: jl.nn.pool(vectors, how) for how in ("sum", "mean", "max")},
        **{f"whole_{how}": jl.nn.pool(batch["history"], how) for how in ("sum", "mean", "max")},
        "softmax": jl.nn.softmax(batch["weights"]),
        "wide_softmax": jl.nn.softmax(vectors),
        "expand": jl.nn.expand(model.items(batch["embedding"]), vectors),
    }


def methods(model, batch):
    history, baskets = batch["history"], batch["baskets"]
    return {
        "lengths": history.lengths,
        "positions": history.positions,
        "mask": history.mask,
        "filled": history.padded(-1),
        "cut": history.padded(width=3),
        "aligned": batch["weights"].padded(width=history.mask.shape[1]) * history.padded(),
        "nested": baskets.padded(),
        "nested_mask": baskets.mask,
        "rebuilt": jl.Ragged.from_lengths(history.values * 2, history.lengths),
        "last": history[-1],
        "sliced": history[1:],
        "chosen": history[batch["embedding"] % 2 == 0],
    }


def attention(model, batch):
    rows = model.items(batch["history"])
    heads, attend = rows.padded().unflatten(2, (4, 4)).transpose(1, 2), nn.functional.scaled_dot_product_attention
    mask = rows.mask[:, None, None]
    return {
        "masked": attend(heads, heads, heads, mask),
        "added": attend(heads, heads, heads, mask.float().log(), scale=3.0),
        "causal": attend(heads, heads[:, :2], heads[:, 2:], is_causal=True, enable_gqa=True),
    }


@pytest.mark.parametrize("forward", [lookups, operations, methods, attention])
def test_ragged_code_agrees_at_other_sizes(forward, tmp_path, capsys):
    model = Bag()
    described = jl.export(model, tmp_path, example=batch_of([3, 0, 5, 1]), forward=forward)
    assert "warning" not in capsys.readouterr().err
    assert not {"label", "title"} & shapes(described["inputs"]).keys()
    for batch in map(batch_of, LENGTHS):
        assert_agrees(tmp_path, batch, forward(model, batch))


def test_a_negative_id_is_an_error_wherever_it_is_one_in_torch(tmp_path):
    model = nn.ModuleList([jl.Embedding(9, 2), nn.Embedding(9, 2), nn.EmbeddingBag(9, 2)])

    def forward(model, ids):
        weight = model[1].weight
        parts = [model[0](ids["own"]), model[1](ids["plain"]), model[2](ids["bag"][:, None]), weight[ids["wraps"]]]
        return sum(parts) + weight.index_select(0, index=ids["selected"])

    ids = {name: torch.tensor([1, 8, 0]) for name in ("own", "plain", "bag", "selected", "wraps")}
    jl.export(model, tmp_path, example=ids, forward=forward)
    ids["wraps"][0] = -1
    assert_agrees(tmp_path, ids, {"output": forward(model, ids)})
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for name in ("own", "plain", "bag", "selected"):
        with pytest.raises(Exception, match="out of data bounds"):
            session.run(None, arrays(ids | {name: ids["wraps"]}))


def test_a_model_is_exported_where_its_training_ended_and_outputs_keep_their_keys(tmp_path):
    class Annealed(nn.Linear):
        def forward(self, batch):
            return {"cost": super().forward(batch["x"])[:, 0] * jl.progress().step, "x": batch["x"] * 2}

    def loss(output, batch):
        return (output["cost"] - batch["cost"]).square()

    rows, model = [{"x": torch.randn(2), "cost": 1.0} for _ in range(8)], Annealed(2, 1)
    jl.fit(model, loss, rows, out=tmp_path / "run", optimizer=torch.optim.Adam, batch_size=8, steps=3)
    jl.export(model, tmp_path / "export", example=(batch := jl.take(rows, range(8))))
    wanted = jl.predict(model, rows)
    assert wanted["cost"].all()
    assert_agrees(tmp_path / "export", batch, {"cost": wanted["cost"], "output_x": wanted["x"]})


def test_a_nan_in_one_history_spoils_no_other_row(tmp_path):
    layer = jl.nn.CandidateAttention(4, ())
    batch = {"history": jl.Ragged.from_lengths(torch.randn(9, 4), [2, 3, 4]), "candidates": torch.randn(3, 4)}
    jl.export(layer, tmp_path, example=batch, forward=lambda layer, batch: layer(**batch))
    batch["history"].values[0, 0] = torch.nan
    assert_agrees(tmp_path, batch, {"output": layer(**batch)})


def test_sequence_layers_take_any_length_and_the_sizes_that_they_refuse_are_named(tmp_path, capsys):
    layers = {"attend": nn.TransformerEncoderLayer(16, 2, 8, batch_first=True), "gru": nn.GRU(16, 4, batch_first=True)}
    model = nn.ModuleDict({"table": jl.Embedding(1000, 16), **layers})

    def forward(model, batch):
        rows = model["table"](batch["history"])
        return model["gru"](model["attend"](rows.padded(), src_key_padding_mask=~rows.mask))[0]

    if torch.__version__ < "2.12":  # whose recurrent layers are wrong at a length that depends on the data
        with pytest.raises(jl.JaglineError, match="nothing was written"):
            jl.export(model, tmp_path, example=batch_of([3, 2]), forward=forward)
        return
    jl.export(model, tmp_path, example=batch_of([3, 2]), forward=forward)
    assert "not checked, with no entries" in capsys.readouterr().err
    for batch in map(batch_of, ([1], [20, 0, 4, 1])):
        assert_agrees(tmp_path, batch, {"output": forward(model.eval(), batch)}, atol=1e-4)


def test_a_pair_calls_the_model_with_x_and_each_part_keeps_its_mode(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2))
    model[3].eval()
    described = jl.export(model, tmp_path, example=[torch.randn(1, 4), torch.zeros(1)])
    assert [module.training for module in model.modules()] == [True, True, True, True, False]
    assert model[1].num_batches_tracked == 0
    assert shapes(described["inputs"]) == {"input": ["rows", 4]}
    x = torch.randn(9, 4)
    assert_agrees(tmp_path, {"input": x}, {"output": model.eval()(x)})


def test_a_tensor_in_and_a_tuple_out_replace_an_earlier_export(readme, tmp_path):
    model = nn.Conv1d(2, 3, 3)
    shutil.copytree(readme[2], tmp_path, dirs_exist_ok=True)
    described = jl.export(model, tmp_path, example=torch.randn(2, 2, 8), forward=lambda model, x: (model(x), x))
    assert shapes(described["inputs"]) == {"input": ["rows", 2, "input_axis_2"]}
    x = torch.randn(5, 2, 31)
    assert_agrees(tmp_path, {"input": x}, {"output_0": model(x), "output_1": x})


def test_an_axis_that_cannot_be_free_is_fixed_with_a_warning(tmp_path, capsys):
    def forward(model, x):
        return x.sum(1) if x.shape[1] > 4 else x.amax(1)

    described = jl.export(nn.Identity(), tmp_path, example=torch.randn(2, 6), forward=forward)
    assert shapes(described["inputs"]) == {"input": ["rows", 6]}
    assert "only rows and entries are free" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["bert", pytest.param("llama", marks=pytest.mark.long)])
def test_a_hugging_face_model_takes_any_rows_and_length(kind, tmp_path):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, vocab_size=50, **sizes)
    task = transformers.AutoModelForSequenceClassification if kind == "bert" else transformers.AutoModelForCausalLM
    model = task.from_config(config)

    def tokens(lengths):
        rows = jl.Ragged.from_lengths(torch.randint(1, 50, (sum(lengths),)), lengths)
        return {"input_ids": rows.padded(), "attention_mask": rows.mask.long()}

    def forward(model, batch):  # the first computes a loss and drops it; the second also gives a cache
        return {"logits": model(**batch).logits} if kind == "bert" else model(**batch)

    labels = {"labels": torch.tensor([0, 1])} if kind == "bert" else {}
    described = jl.export(model, tmp_path, example=labels | tokens([6, 6]), forward=forward)
    assert [*shapes(described["inputs"])] == ["input_ids", "attention_mask"]
    for batch in map(tokens, ([1], [19, 3, 7, 1, 12])):
        assert_agrees(tmp_path, batch, {"logits": model.eval()(**batch).logits})


FAILURES = {
    "a Python loop over a Ragged's rows.*test_own_model_export.py": lambda batch: sum(map(sum, batch["weights"])),
    "reads 'title'": lambda batch: batch["label"] + torch.tensor([len(title) for title in batch["title"]]),
    "depends on a tensor's values": lambda batch: batch["label"] * (2 if batch["label"].sum() > 0 else 1),
    "fixes the number of rows": lambda batch: sum(batch["label"][row] for row in range(len(batch["label"]))),
    "no ONNX form of the operator.*bessel": lambda batch: torch.special.bessel_j0(batch["label"]),
    "differs from PyTorch.*at rows 7": lambda batch: batch["label"] * (2 if len(batch["label"]) > 6 else 1),
    "cannot trace pack_padded_sequence": lambda batch: (
        nn.utils.rnn.pack_padded_sequence(
            batch["weights"].padded(width=3), torch.ones_like(batch["embedding"]), batch_first=True
        ).data
    ),
    "is NaN for the example": lambda batch: batch["label"] * torch.nan,
    "gives str.*forward=": lambda batch: "yes",
}


@pytest.mark.parametrize("message", FAILURES)
def test_a_failure_is_explained_and_changes_nothing(message, readme):
    folder, model, usual_len = readme[2], Bag(), len
    before = {path: path.read_bytes() for path in folder.iterdir()}, sorted(folder.parent.iterdir())
    with pytest.raises(jl.JaglineError, match=message):
        jl.export(model, folder, example=batch_of([3, 0, 2]), forward=lambda _, batch: FAILURES[message](batch))
    assert before == ({path: path.read_bytes() for path in folder.iterdir()}, sorted(folder.parent.iterdir()))
    assert model.training and builtins.len is usual_len and torch.backends.mha.get_fastpath_enabled()


def test_two_threads_export_in_turn_and_leave_len_as_it_was(tmp_path):
    usual_len, models, batch = len, [Bag(), Bag()], batch_of([3, 0, 2])
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda model, name: jl.export(model, tmp_path / name, example=batch), models, "ab"))
    assert builtins.len is usual_len and torch.backends.mha.get_fastpath_enabled()
    for model, name in zip(models, "ab", strict=True):
        (found,) = onnxruntime.InferenceSession(tmp_path / name / "model.onnx").run(
            None, arrays({"history": batch["history"]})
        )
        np.testing.assert_allclose(found, model(batch).detach(), atol=1e-5)


def test_wrong_arguments_are_explained(tmp_path):
    out, batch = tmp_path / "export", batch_of([2])
    for message, source, options in [
        ("needs a batch", Bag(), {}),
        ("checkpoint is for a run", Bag(), {"example": batch, "checkpoint": 3}),
        ("are for a model", tmp_path, {"example": batch}),
        ("or a torch.nn.Module, not function", lookups, {"example": batch}),
        ("one row or more", Bag(), {"example": {"title": ["text"]}}),
        ("bfloat16", Bag().bfloat16(), {"example": batch}),
        ("named 'history_values'", Bag(), {"example": batch | {"history_values": batch["label"]}}),
        (r"items.weight is a split table.*run.load_weights\(model\)", Bag(split=True), {"example": batch}),
    ]:
        with pytest.raises(jl.JaglineError, match=message):
            jl.export(source, out, **options)
    assert not out.exists()
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(jl.JaglineError, match="is not an export"):
        jl.export(Bag(), tmp_path, example=batch)


def test_a_split_table_exports_once_it_is_whole_and_an_example_of_one_empty_row_is_enough(readme, tmp_path):
    model, batch = Bag(split=True), batch_of(LENGTHS[-1])
    readme[1].load_weights(model)
    jl.export(model, tmp_path, example=batch_of([0]))
    assert_agrees(tmp_path, batch, {"output": readme[0](batch)})
