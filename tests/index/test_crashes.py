"""A writer that is killed, or runs out of space, leaves the index as it was before or after."""

import multiprocessing
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

import kspd_retrieval as kr
from tests.index.vectors import About, contents, label_of, number_of, vectors_of
from tests.launching import ENVIRONMENT

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL and resource limits")

# A server that has imported the package starts each writer in a moment.
CONTEXT = multiprocessing.get_context("forkserver" if sys.platform != "win32" else "spawn")
CONTEXT.set_forkserver_preload(["kspd_retrieval._index", "tests.index.vectors", "pytest"])


def change(folder, operation, argument, started):
    index = kr.Index.open(folder)
    started.send(True)
    getattr(index, operation)(**argument)


def start(*arguments):
    receiver, sender = CONTEXT.Pipe(False)
    (process := CONTEXT.Process(target=change, args=(*arguments, sender))).start()
    assert receiver.poll(120)
    return process


@pytest.mark.slow
def test_fifty_kills_leave_the_index_whole_and_never_trouble_a_reader(index, write, tmp_path):
    folder, rng, more = tmp_path / "index", random.Random(0), set(range(1000, 4000))
    batch = write(tmp_path / "more.npz", sorted(more), labels=["more"] * len(more))
    done, faults, answers = threading.Event(), [], []

    def read():
        query = vectors_of([5])[0]
        while not done.wait(0.005):
            try:
                for match in index.query(query, 20).matches:
                    assert match.score == pytest.approx(vectors_of([number_of(match)])[0] @ query, abs=1e-5)
                    assert match.label in ("more", label_of(number_of(match)))
                answers.append(1)
            except BaseException as fault:
                faults.append(fault)

    (reader := threading.Thread(target=read)).start()
    lengths, kills, before = {}, dict.fromkeys(("add", "remove", "rebuild"), 0), set(range(300))
    try:
        while sum(kills.values()) < 50 or min(kills.values()) < 10:
            if rng.random() < 0.35:
                step, after = ("rebuild", {"preset": rng.choice(["exact", "hnsw", "ivf-sq"])}), before
            else:
                step, after = (
                    (("remove", {"label": "more"}), before - more)
                    if more <= before
                    else (("add", {"data": batch, "overwrite": True}), before | more)
                )
            process, began = start(folder, *step), time.monotonic()
            process.join(rng.uniform(0, 1.3 * lengths[step[0]]) if step[0] in lengths else None)
            process.kill()
            process.join()
            assert process.exitcode in (0, -signal.SIGKILL)
            if process.exitcode:
                kills[step[0]] += 1
                lengths[step[0]] *= 1.1
            else:
                lengths[step[0]] = time.monotonic() - began
            reopened = kr.Index.open(folder)
            allowed, before = (before, after) if process.exitcode else (after,), contents(reopened)
            assert before in allowed and len(reopened) == len(before)
    finally:
        done.set()
        reader.join()
    assert faults == [] and len(answers) > 50
    index.rebuild()
    assert sorted(path.name.partition("-")[0] for path in folder.iterdir() if path.is_dir()) == ["model", "snapshot"]


@pytest.mark.slow
def test_a_killed_rename_table_undo_export_or_rollback_happens_whole_or_not_at_all(photos, run, model_folder, tmp_path):
    folder, rng = tmp_path / "index", random.Random(0)
    with kr.Index.build(folder, photos, run) as index:
        index.add_image(photos / "train/class0/0.jpg")
        index.rebuild(model_folder)

    def state(place):
        with kr.Index.open(place) as index:
            found = index.query(photos / "test/class0/0.jpg", 99).matches
            images = {match.id: (match.label, About(match.score), Path(match.path).exists()) for match in found}
            return images, index.classes(), [change["description"] for change in index.history()]

    steps = [("rename", {"old": "class0", "new": "class1"}), ("set_classes", {"table": {"class1": {"price": 2}}})]
    steps += [("remove", {"label": "class1"}), ("undo", {}), ("rollback", {}), ("export", {"folder": tmp_path / "out"})]
    kills = 0
    for step in steps:
        before, rehearsal = state(folder), shutil.copytree(folder, tmp_path / step[0])
        process, began = start(rehearsal, *step), time.monotonic()
        process.join()
        length, after = time.monotonic() - began, state(rehearsal)
        for _ in range(4):
            shutil.rmtree(tmp_path / "out", ignore_errors=True)
            process = start(victim := shutil.copytree(folder, tmp_path / f"victim-{rng.random()}"), *step)
            process.join(rng.uniform(0, length) * rng.choice([0.1, 1]))
            process.kill()
            process.join()
            kills += process.exitcode == -signal.SIGKILL
            assert state(victim) in (before, after)
            assert not (tmp_path / "out").exists() or (tmp_path / "out/model/config.json").exists()
        folder = rehearsal
    assert kills >= 6


@contextmanager
def files_limited_to(size):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("operation", ["add", "rebuild"])
def test_a_write_that_runs_out_of_space_changes_nothing(operation, index, write, tmp_path):
    more = write(tmp_path / "more.npz", range(300, 3000))
    with pytest.raises(kr.KSPDError, match="Free some space"), files_limited_to(50_000):
        index.add(more) if operation == "add" else index.rebuild(preset="hnsw")
    reopened = kr.Index.open(tmp_path / "index")
    assert contents(reopened) == set(range(300))
    assert reopened.info()["preset"] == "exact"


def test_reading_needs_no_writing(index, tmp_path):
    index.remove("/photos/0.jpg")
    with files_limited_to(0):
        reader = kr.Index.open(tmp_path / "index")
        found, count = contents(reader), reader.info()["count"]
        model = kr.load_model(tmp_path / "index")
    assert (found, count) == (set(range(1, 300)), 299)
    assert model.embedding_size == 16


@pytest.mark.slow
def test_a_reader_that_cannot_lock_reads_again_after_a_write(index, tmp_path):
    store, counts = index._store, []

    def count_beside_a_writer():
        counts.append(store.count())
        if len(counts) == 1:
            limit.__exit__(None, None, None)
            start(tmp_path / "index", "remove", {"label": "label0"}).join()
        return counts[-1]

    (limit := files_limited_to(0)).__enter__()
    assert store.read(count_beside_a_writer) == 257
    assert counts == [300, 257]


ON_A_FULL_DISK = """
import shutil, sys
from contextlib import suppress
from pathlib import Path
import kspd_retrieval as kr
from tests.index.vectors import contents

original, disk, elsewhere = map(Path, sys.argv[1:])
index = kr.Index(shutil.copytree(original, disk / "index"))
with suppress(OSError):
    (disk / "filler").write_bytes(bytes(2**24))
before = contents(index)
assert before and contents(index.copy(elsewhere)) == before
try:
    index.remove(label="label0")
except kr.KSPDError as error:
    assert "Free some space" in str(error), error
assert contents(index) == before
(disk / "filler").unlink()
print(index.remove(label="label0"))
"""


@pytest.mark.slow
def test_an_index_on_a_disk_that_is_really_full_can_be_searched_and_copied_away(index, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    mounted = ["unshare", "--map-root-user", "--mount", "sh", "-c", 'mount -t tmpfs -o size=8m none "$0" && "$@"', disk]
    if sys.platform != "linux" or subprocess.run([*mounted, "true"], capture_output=True).returncode:
        pytest.skip("needs to mount a small disk")
    script = [sys.executable, "-c", ON_A_FULL_DISK, tmp_path / "index", disk, tmp_path / "copy"]
    done = subprocess.run([*mounted, *script], capture_output=True, text=True, env=ENVIRONMENT)
    assert done.stdout == "43\n", done.stderr
