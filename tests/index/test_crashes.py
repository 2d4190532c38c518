"""A writer that is killed, or runs out of space, leaves the index as it was before or after."""

import multiprocessing
import random
import signal
import sys
import threading
import time

import pytest

import kspd_retrieval as kr
from tests.index.vectors import contents, label_of, number_of, vectors_of

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL and resource limits")

# A server that has imported the package starts each writer in a moment.
CONTEXT = multiprocessing.get_context("forkserver" if sys.platform != "win32" else "spawn")
CONTEXT.set_forkserver_preload(["kspd_retrieval._index", "tests.index.vectors", "pytest"])


def change(folder, operation, argument, started):
    index = kr.Index.open(folder)
    started.send(True)
    index.add(argument) if operation == "add" else getattr(index, operation)(**argument)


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
                    else (("add", batch), before | more)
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
    assert len([path for path in folder.iterdir() if "sqlite" not in path.name]) == 3  # Model, snapshot, lock.


@pytest.mark.parametrize("operation", ["add", "rebuild"])
def test_a_write_that_runs_out_of_space_changes_nothing(operation, index, write, tmp_path):
    import resource

    more, limits = write(tmp_path / "more.npz", range(300, 3000)), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(kr.KSPDError, match="Free some space"):
            index.add(more) if operation == "add" else index.rebuild(preset="hnsw")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    reopened = kr.Index.open(tmp_path / "index")
    assert (contents(reopened), reopened.info()["preset"]) == (set(range(300)), "exact")
