import json
import shutil
import signal
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import skimage.data
import timm
import torch
from PIL import Image

import kspd_retrieval as kr
from tests.launching import KSPD, finish, start
from tests.photographs import TINY, words


def test_from_a_run_to_a_search(kspd, run, photos, tmp_path):
    query, index = photos / "test/class2/0.jpg", tmp_path / "index"
    assert json.loads(kspd("evaluate", run, photos, "--json")[1]) == json.loads((run / "metrics.json").read_text())
    assert (
        json.loads(kspd("evaluate", run, photos, "--protocol", "unseen", "--rerank", "mmd", "--json")[1])["queries"]
        == 18
    )
    prediction, again = json.loads(kspd("predict", run, query, query, "--json")[1])
    assert prediction["label"] == again["label"]
    assert sum(guess["probability"] for guess in prediction["classes"]) == pytest.approx(1)

    assert kspd("embed", run, photos, "--split", "train", "--out", tmp_path / "train.npz")[0] == 0
    with np.load(tmp_path / "train.npz") as arrays:
        assert (arrays["embeddings"].shape, arrays["labels"][0]) == ((24, 16), "class0")
    assert kspd("index", "build", index, tmp_path / "train.npz", "--model", run)[0] == 0
    assert "Added 12" in kspd("index", "add", index, photos / "test")[2]
    assert "Removed 10" in kspd("index", "remove", index, query, "--label", "class0")[2]
    assert kspd("index", "rebuild", index, "--preset", "half")[0] == 0
    info = json.loads(kspd("index", "info", index, "--json")[1])
    assert [info[key] for key in ("count", "dim", "preset", "format_version")] == [26, 16, "half", 3]
    (result,) = json.loads(kspd("index", "query", index, query, "-k", 5, "--one-per-label", "--json")[1])
    assert (result["query"], result["label"], len(result["matches"])) == (str(query), "class2", 3)
    assert "class2, with" in kspd("index", "query", index, query, "--box", "0,0,70,70", "--rerank", "qe")[1]
    assert kr.evaluate(index, photos) == kr.evaluate(run, photos)


def test_compare_searches_on_validation_and_goes_on_where_it_stopped(kspd, photos, tmp_path):
    free_rates = {key: value for key, value in TINY.items() if not key.endswith("lr")}
    settings = words(free_rates | {"train.epochs": 0, "train.whitening": 1})
    command = "compare", photos, *settings, "--seeds", 2, "--out", tmp_path / "pools", "--json", "--pools"
    _, out, err = kspd(*command, "avg")
    assert (err.count("validates"), err.count("avg, seed")) == (4, 2)
    _, both, err = kspd(*command, "avg,kspd")
    assert "Tuning avg" not in err
    assert "avg, seed" not in err
    assert json.loads(both)[0] == json.loads(out)[0]
    assert {"pool", "dim", "seconds", "top1", "recall@1", "map@r", "spread"} <= json.loads(both)[1].keys()
    assert "train.seed was 0" in kspd(*command, "avg", "train.seed=5")[2]


def test_compare_sets_kspd_against_a_transformers_token(kspd, lookalikes, tmp_path):
    fixed = {"train.epochs": 0, "train.trained_stages": 0, "train.whitening": 1, "data.val_fraction": 0}
    settings = words(TINY | fixed | {"model.backbone": "test_vit", "model.pool_options.reduce_to": 16})
    command = "compare", lookalikes, *settings, "--seeds", 2, "--out", tmp_path
    *baselines, ours = rows = json.loads(kspd(*command, "--json")[1])
    assert [(row["pool"], "lead" in row) for row in rows] == [("cls", 0), ("avg", 0), ("gem", 0), ("kspd", 1)]
    for name in ("top1", "recall@1", "map@r"):
        lead, best = ours["lead"][name], max(baselines, key=lambda row: row[name])
        assert (lead["over"], lead["mean"]) == (best["pool"], pytest.approx(ours[name] - best[name], abs=1e-5))
        assert lead["low"] <= lead["mean"] <= lead["high"]
    interval = "[{:+.1f}, {:+.1f}]".format(100 * lead["low"], 100 * lead["high"])
    assert interval in kspd(*command)[1] and interval in (tmp_path / "compare.html").read_text()


def test_a_comparison_refuses_to_go_on_without_a_setting_that_it_began_with(kspd, photos, tmp_path):
    settings = words(TINY | {"train.epochs": 0, "data.val_fraction": 0})
    command = "compare", photos, *settings, "--pools", "avg", "--seeds", 1, "--out", tmp_path
    kspd(*command, "train.whitening=1")
    status, _, err = kspd(*command)
    assert status == 2
    assert "train.whitening was 1.0 and is now 4.0" in err


def test_a_comparison_runs_a_damaged_trial_again(kspd, photos, tmp_path):
    settings = words(TINY | {"train.epochs": 0, "train.whitening": 1, "model.stages": 1})
    command = "compare", photos, *settings, "--pools", "avg", "--seeds", 2, "--out", tmp_path
    kspd(*command)
    next(tmp_path.glob("trials/*")).write_text("{")
    status, _, err = kspd(*command)
    assert (status, err.count("avg, seed")) == (0, 1)


@pytest.mark.slow
def test_the_demo_tells_look_alikes_apart_and_leaves_its_pages(kspd, pretrained, drawn_plots, tmp_path):
    status, out, _ = kspd("demo", "--out", tmp_path)
    assert status == 0 and "results.html" in out
    figures = kr.Index.open(tmp_path / "index").evaluate(tmp_path / "photos")
    assert figures["top1"] == 1 and figures["unknown_auroc"] > 0.95
    assert (tmp_path / "results.html").read_text().count("with the keypoints that match") >= 6
    assert "Synthetic views" in (tmp_path / "evaluation.html").read_text()


def test_compare_on_one_split_never_reads_the_others(kspd, photos, tmp_path):
    data = shutil.copytree(photos, tmp_path / "data")
    (data / "test/class0/0.jpg").write_text("no image")
    settings = *words(TINY | {"train.epochs": 0, "train.whitening": 1, "model.stages": 1}), "data.val_fraction=.3"
    status, out, err = kspd("compare", data, *settings, "--split", "train", "--pools", "avg", "--out", tmp_path / "out")
    assert (status, "avg" in out, "0.jpg" in err) == (0, True, False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["trian"], "train"),
        (["train", "cpu"], "--out"),
        (["train", "cpu", "photos", "--out", "run"], "KEY=VALUE"),
        (["train", "cpu", "--out", "run"], "data.root"),
        (["recipes", "defualt"], "Did you mean 'default'"),
        (["index", "info", "."], "not an index"),
        (["index", "query", ".", "a.jpg", "--html", "a.jpg"], "results.html"),
        (["export", "resnet81", "--onnx", "a.onnx"], "Did you mean"),
        (["embed", "resnet18", ".", "--out", "a.npz", "--device", "gpu"], "Cannot use the device"),
    ],
    ids=str,
)
def test_a_mistake_ends_in_status_2_and_one_message(arguments, message, kspd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, out, err = kspd(*arguments)
    assert (status, out, err.count("kspd: "), list(tmp_path.iterdir())) == (2, "", 1, [])
    assert message in err


@pytest.mark.slow
def test_help_and_the_layer_load_no_heavy_library():
    script = (
        "import sys, timm, kspd_retrieval; timm.create_model('kspd_resnet18'); first = set(sys.modules)\n"
        "from kspd_retrieval._cli import main; main(['--version']); main(['index', 'query', '--help'])\n"
        "heavy = {'faiss', 'pytorch_metric_learning', 'accelerate', 'pydantic',\n"
        "         'matplotlib', 'sklearn', 'pillow_heif'}\n"
        "assert not heavy & set(sys.modules) and 'cyclopts' not in first"
    )
    out, _ = finish(start(sys.executable, "-c", script))
    assert out.startswith(kr.__version__) and "Example" in out


@pytest.mark.slow
def test_ctrl_c_and_a_closed_pipe_leave_no_traceback_and_a_log_no_bars(photos, tmp_path):
    process = start(*KSPD, "recipes")
    process.stdout.close()
    assert (process.wait(), process.stderr.read()) == (141, "")
    settings = words(TINY | {"data.root": photos, "train.epochs": 999})
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job would pass on "ignore".
    process = start(*KSPD, "train", "cpu", *settings, "--out", tmp_path / "run")
    assert any("Fine-tuning" in line for line in process.stderr)
    process.send_signal(signal.SIGINT)
    err = finish(process, 130)[1]
    assert err.endswith("kspd: Interrupted.\n") and "Traceback" not in err and "%|" not in err


SPAWNED = """
import multiprocessing, sys
import kspd_retrieval as kr
from tests.photographs import TINY

def ask(index, image):
    return kr.Index.open(index).query(image).label

if __name__ == "__main__":
    multiprocessing.set_start_method("spawn")
    photos, out = sys.argv[1:]
    kr.train("cpu", TINY | {"data.root": photos}, out=out + "/run")
    kr.Index.build(out + "/index", photos, out + "/run")
    with multiprocessing.Pool(1) as pool:
        print(pool.apply(ask, (out + "/index", photos + "/test/class1/0.jpg")))
"""


@pytest.mark.slow
def test_the_api_works_under_spawn(photos, tmp_path):
    (tmp_path / "script.py").write_text(SPAWNED)
    assert (
        finish(start(sys.executable, tmp_path / "script.py", photos, tmp_path, stdin=subprocess.DEVNULL))[0]
        == "class1\n"
    )


@pytest.mark.slow
def test_onnx_runtime_agrees_on_a_transformer_s_token_and_attention(kspd, tmp_path):
    net = timm.create_model("test_vit", img_size=64, depth=1)
    # The export's time goes by the solver's steps. The test on photographs has two stages, and the default eps.
    model = kr.swap_pool(net, reduce_to=8, embed_dim=8, stages=1, eps=0.1).eval()
    pixels = torch.randn(3, 3, 64, 64)
    with torch.no_grad():
        torch.nn.init.normal_(model.backbone.net.blocks[-1].attn.qkv.weight, std=0.3)  # Or it attends evenly.
        model.neck.fit_statistics(model.describe(model.backbone(pixels)))
        expected = model.embed(pixels).numpy()
    kr.save_model(model, tmp_path / "model")
    assert kspd("export", tmp_path / "model", "--onnx", tmp_path / "model.onnx")[0] == 0
    (found,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["embedding"], {"pixels": pixels.numpy()})
    assert (found * expected).sum(1).min() >= 0.9999


@pytest.mark.slow
def test_onnx_runtime_agrees_with_torch_on_photographs(kspd, pretrained, tmp_path):
    photographs = [Image.fromarray(load()) for load in (skimage.data.chelsea, skimage.data.coffee, skimage.data.rocket)]
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(pretrained))
    pixels, model = torch.stack([transform(image) for image in photographs]), kr.load_model("resnet18")
    with torch.no_grad():  # Centred, since uncentred embeddings are all nearly parallel.
        model.neck.fit_statistics(model.describe(model.backbone(pixels)))
        expected = model.embed(pixels).numpy()
    kr.save_model(model, tmp_path / "model")
    assert kspd("export", tmp_path / "model", "--onnx", tmp_path / "model.onnx")[0] == 0
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["input_size"]) == [3, 224, 224]
    for size in (1, 3):
        (found,) = session.run(["embedding"], {"pixels": pixels[:size].numpy()})
        assert (found * expected[:size]).sum(1).min() >= 0.9999
