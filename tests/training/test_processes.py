"""Real processes: several give what one gives, and a killed one loses nothing."""

import json
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file

import kspd_retrieval as kr
from kspd_retrieval._distributed import Processes
from kspd_retrieval._training.checkpoints import load_checkpoint
from tests.launching import ENVIRONMENT, KSPD, finish, free_port, launcher, on_two_processes, start
from tests.photographs import TINY, picture, words, write_shelves
from tests.training.gradients import CASES, gradient_of

pytestmark = pytest.mark.slow

# The thread count changes the rounding. Adam would magnify that, and so would long steps once it flips a ReLU.
SGD = TINY | {"train.optimizer": "sgd", "train.lr": 0.001, "train.neck_lr": 0.01, "train.head_lr": 0.01}
MODULE = ("-m", "kspd_retrieval")


def last_weights(run):
    return load_checkpoint(run / "checkpoints/last.safetensors").weights


@pytest.mark.parametrize(
    "settings",
    [
        {"loss.metric.MultiSimilarityLoss.miner": "MultiSimilarityMiner", "model.horde.dim": 16},
        {"loss.metric.ProxyAnchorLoss.weight": 0.1, "train.cache": False, "train.trained_stages": "all"},
        {"train.batch_size": 7, "train.micro_batch_size": 3, "train.trained_stages": "all"},
    ],
    ids=["pairs", "proxies", "an odd batch"],
)
def test_two_processes_train_as_one(settings, photos, tmp_path):
    settings = SGD | settings | {"data.root": photos, "model.pool_options.reduce_to": 24, "model.embed_dim": 0}
    metrics = kr.train("cpu", settings, out=tmp_path / "one")
    out, err = on_two_processes(*MODULE, "train", "cpu", *words(settings), "--out", tmp_path / "two")
    assert (err.count("Processes: 2"), err.count("Fine-tuning, epoch 2/2"), out.count("recall@1")) == (1, 1, 1)
    one, two = last_weights(tmp_path / "one"), last_weights(tmp_path / "two")
    torch.testing.assert_close(one, two, atol=5e-5, rtol=0)
    kr.train("cpu", settings | {"train.epochs": 0}, out=tmp_path / "half")
    moved = max(
        (value - one[key]).abs().max() for key, value in last_weights(tmp_path / "half").items() if "backbone" in key
    )
    assert moved > 2e-3
    assert json.loads((tmp_path / "two/metrics.json").read_text()) == pytest.approx(metrics)


def test_two_machines_finish_a_run(photos, tmp_path):
    port, command = free_port(), [*MODULE, "train", "cpu", *words(TINY), f"data.root={photos}", "--out"]
    machines = [start(*launcher(port, 2, rank), *command, tmp_path / f"disk{rank}") for rank in (0, 1)]
    logs = [finish(machine)[1] for machine in machines]
    assert "Processes: 2" in logs[0] and "epoch" not in logs[1]
    assert [path.name for path in tmp_path.iterdir()] == ["disk0"]
    assert kr.load_model(tmp_path / "disk0").num_classes == 4


def test_a_mistake_is_reported_once(photos, tmp_path):
    arguments = "train", "cpu", *words(TINY), f"data.root={photos}", "train.per_class=1", "--out", tmp_path / "run"
    _, err = finish(start(*launcher(free_port()), *MODULE, *arguments), status=1)
    assert err.count("needs pairs") == 1


def test_micro_batches_on_two_processes_give_the_whole_batchs_gradient(lookalikes, tmp_path):
    on_two_processes("-m", "tests.training.gradients", lookalikes, tmp_path / "two.safetensors")
    found = load_file(tmp_path / "two.safetensors")
    for pool, size in CASES:
        whole = gradient_of(lookalikes, Processes.single("cpu"), pool, None)
        assert (found[f"{pool} {size}"] - whole).norm() < 1e-5 * whole.norm()


def test_the_launcher_leaves_one_process_every_core(photos, tmp_path):
    environment = {name: value for name, value in ENVIRONMENT.items() if not name.endswith("_NUM_THREADS")}
    command = *MODULE, "train", "cpu", *words(TINY), f"data.root={photos}", "train.epochs=0", "--out", tmp_path / "run"
    _, err = finish(start(sys.executable, "-m", "accelerate.commands.launch", *command, env=environment))
    unlaunched = start(sys.executable, "-c", "import torch; print(torch.get_num_threads())", env=environment)
    assert f"Threads in each: {int(finish(unlaunched)[0])}." in err


def test_workers_need_no_main_guard_and_outlast_a_sigterm_to_the_whole_job(photos, tmp_path):
    settings = TINY | {"data.root": str(photos), "data.augment": "crop", "train.epochs": 15}
    kr.train("cpu", settings, out=tmp_path / "threads")
    settings["data.workers"] = 2
    script = tmp_path / "unguarded.py"
    script.write_text(f"import kspd_retrieval as kr\nprint('ran')\nkr.train('cpu', {settings}, out='run', resume=True)")
    process = start(sys.executable, script, cwd=tmp_path, start_new_session=True)
    assert any("Fine-tuning, epoch 2/" in line for line in process.stderr)
    assert len(psutil.Process(process.pid).children()) >= 2
    os.killpg(process.pid, signal.SIGTERM)
    assert finish(process, 143)[0] == "ran\n"
    finish(start(sys.executable, script, cwd=tmp_path))
    torch.testing.assert_close(last_weights(tmp_path / "threads"), last_weights(tmp_path / "run"), atol=0, rtol=0)


def test_two_processes_evaluate_and_index_as_one(run, photos, tmp_path):
    data = shutil.copytree(photos, tmp_path / "data")
    (data / "test/class0/0.jpg").unlink()  # 35 images, which two cannot share evenly.
    (data / "test/class1/0.jpg").write_text("no image")
    out, _ = on_two_processes(*MODULE, "evaluate", run, data, "--json")
    assert json.loads(out) == pytest.approx(kr.evaluate(run, data))

    on_two_processes(*MODULE, "index", "build", tmp_path / "two", data / "train", "--model", run)
    on_two_processes(*MODULE, "index", "add", tmp_path / "two", data / "test")
    kr.Index.build(tmp_path / "one", data / "train", run).add(data / "test")
    on_two_processes(*MODULE, "embed", run, data, "--out", tmp_path / "two.npz")
    kr.Index.build(tmp_path / "embedded", tmp_path / "two.npz", run)
    one, *others = (
        kr.Index.open(tmp_path / name).query(picture(1, 7), 99).matches for name in ("one", "two", "embedded")
    )
    for other in others:
        assert [(m.id, m.path, m.label) for m in one] == [(m.id, m.path, m.label) for m in other]
        np.testing.assert_allclose([m.score for m in one], [m.score for m in other], atol=1e-3)


def test_two_processes_choose_and_refit_as_one(pretrained, tmp_path):
    few, more = write_shelves(tmp_path / "few", 2, 2), write_shelves(tmp_path / "more", 5, 9, seed=1)
    on_two_processes(*MODULE, "index", "build", tmp_path / "two", few, "--image-size", "96")
    _, said = on_two_processes(*MODULE, "index", "add", tmp_path / "two", more)
    assert said.count("Chose layer") == 1
    kr.Index.build(tmp_path / "one", few, image_size=96).add(more)
    one, two = (kr.load_model(tmp_path / name) for name in ("one", "two"))
    assert one.head == two.head
    assert torch.cosine_similarity(one.focus.coefficients, two.focus.coefficients, 0) > 0.99


def test_a_users_own_ddp_loop_trains_a_model_that_can_be_indexed(photos, tmp_path):
    on_two_processes(Path(__file__).with_name("own_loop.py"), tmp_path / "model")
    assert len(kr.Index.build(tmp_path / "index", photos, tmp_path / "model")) == 36


def test_a_run_killed_between_and_during_checkpoints_ends_bit_for_bit_the_same(photos, tmp_path):
    settings = TINY | {"data.root": photos, "data.augment": "crop", "train.head_epochs": 10, "train.epochs": 15}
    command = [*KSPD, "train", "cpu", *words(settings), "--resume", "--out"]
    finish(start(*command, tmp_path / "straight"))
    killed = tmp_path / "killed"

    for line_to_see, while_writing in (("Head training, epoch 3/", False), ("Fine-tuning, epoch 2/", True)):
        process = start(*command, killed)
        assert any(line_to_see in line for line in process.stderr)
        while while_writing and process.poll() is None:
            process.send_signal(signal.SIGSTOP)
            time.sleep(0.002)
            if any(killed.glob("checkpoints/.*")):
                break
            process.send_signal(signal.SIGCONT)
            time.sleep(0.001)
        process.kill()
        finish(process, -signal.SIGKILL)
    assert any(killed.glob("checkpoints/.*"))
    assert "Going on from" in finish(start(*command, killed))[1]
    torch.testing.assert_close(last_weights(tmp_path / "straight"), last_weights(killed), atol=0, rtol=0)
    assert len({(run / "model/model.safetensors").read_bytes() for run in (tmp_path / "straight", killed)}) == 1
