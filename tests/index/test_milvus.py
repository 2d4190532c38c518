"""What only an index in Milvus has: its limits, its credentials, and writers that die or overlap."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest
from PIL import Image
from pymilvus import MilvusClient

import kspd_retrieval as kr
from kspd_retrieval._index import BrowsableIndex
from kspd_retrieval._index.milvus import class_means, client, store
from kspd_retrieval._index.milvus.class_means import ClassMeans
from kspd_retrieval._index.milvus.client import Client, Partition
from kspd_retrieval._index.milvus.schema import fact_row
from kspd_retrieval._index.milvus.store import MilvusStore
from kspd_retrieval._index.records import tag
from kspd_retrieval._index.sync import Sync
from tests.index.vectors import around, class_sums, contents, everything, vectors_of
from tests.launching import free_port
from tests.milvus import STANDALONE, can_isolate
from tests.photographs import picture, write_classes


@pytest.fixture
def address(milvus):
    return milvus.new_address()


@pytest.fixture
def index(address, write, model_folder, tmp_path):
    return BrowsableIndex.build(address, write(tmp_path / "first.npz", range(70)), model_folder)


@pytest.fixture
def bare(milvus, address):
    """A client of pymilvus, and the collection's name."""
    return MilvusClient(f"http://127.0.0.1:{milvus.port}"), address.rpartition("/")[2]


def die(*_):
    raise KeyboardInterrupt


def test_tags_are_those_that_stored_collections_have():
    assert (tag("label", "車"), tag("path", b"/a"), fact_row("settings")) == (
        7861805877128339172,
        8571203373362566945,
        -3412342303217515625,
    )


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("milvus://127.0.0.1:1/my-photos", "letters, digits and underscores"),
        ("milvus://127.0.0.1:1", "HOST:PORT/NAME"),
        ("milvus://me:secret@127.0.0.1:1/photos", "MILVUS_TOKEN"),
    ],
)
def test_a_wrong_address_is_explained(address, message):
    with pytest.raises(kr.KSPDError, match=message) as refusal:
        kr.Index.open(address)
    assert "secret" not in str(refusal.value)


def test_the_token_comes_from_the_environment(monkeypatch):
    """Milvus Lite has no users, so a bare gRPC server notes what it is sent."""
    seen, port = {}, free_port()

    class Listener(grpc.GenericRpcHandler):
        def service(self, call):
            seen.update(call.invocation_metadata)
            return grpc.unary_unary_rpc_method_handler(lambda _, c: c.abort(grpc.StatusCode.UNAUTHENTICATED, "no"))

    server = grpc.server(ThreadPoolExecutor(1), [Listener()])
    server.add_insecure_port(f"127.0.0.1:{port}")
    server.start()
    monkeypatch.setenv("MILVUS_TOKEN", "me:secret")
    with pytest.raises(kr.KSPDError, match="MILVUS_TOKEN"):
        kr.Index.open(f"milvus://127.0.0.1:{port}/photos")
    server.stop(0)
    assert seen["authorization"] == "bWU6c2VjcmV0"


def test_another_program_s_collection_is_left_alone(bare, address, write, model_folder, tmp_path):
    pymilvus, name = bare
    pymilvus.create_collection(name, 16)
    with pytest.raises(kr.KSPDError, match="kspd did not make"):
        kr.Index.build(address, write(tmp_path / "v.npz", range(9)), model_folder)
    assert pymilvus.has_collection(name)


def test_an_open_index_lets_its_vector_index_be_replaced(index, bare, address, model_folder, tmp_path, monkeypatch):
    pymilvus, name = bare
    monkeypatch.setattr(client, "SECONDS_BEFORE_RELOADING", 1000)
    monkeypatch.setattr(client, "SECONDS_FOR_A_REBUILD_TO_LOAD", 0)
    pymilvus.release_collection(name)
    for _ in range(2):
        with pytest.raises(kr.KSPDError, match=r"released|not loaded"):
            len(index)
    pymilvus.drop_index(name, *pymilvus.list_indexes(name))
    with pytest.raises(kr.KSPDError, match=r"no vector index|already an index"):  # Lite can still load it.
        kr.Index.build(address, tmp_path / "first.npz", model_folder)

    pymilvus.create_index(name, pymilvus.prepare_index_params("vector", index_type="FLAT", metric_type="IP"))
    pymilvus.load_collection(name)
    assert len(index) == 70


def test_a_build_that_another_overtakes_leaves_that_one_alone(address, write, model_folder, tmp_path, monkeypatch):
    put = Sync.put

    def overtaken(*arguments):
        monkeypatch.setattr(Sync, "put", put)
        kr.Index.build(address, write(tmp_path / "second.npz", range(5)), model_folder)
        put(*arguments)

    monkeypatch.setattr(Sync, "put", overtaken)
    with pytest.raises(kr.KSPDError):
        kr.Index.build(address, write(tmp_path / "first.npz", range(10, 20)), model_folder)
    assert contents(kr.Index.open(address)) == set(range(5))


def test_a_long_add_undoes_nothing_that_people_did_meanwhile(index, address, write, tmp_path, monkeypatch):
    other, put = kr.Index.open(address), Sync.put
    id = everything(index)[Path("/photos/0.jpg")].id

    def overtaken(*arguments):
        other.relabel(id, "corrected")
        other.remove("/photos/1.jpg")
        put(*arguments)

    monkeypatch.setattr(Sync, "put", overtaken)
    index.add(write(tmp_path / "changed.npz", [0, 1], embeddings=vectors_of([100, 101])))
    best = index.search(vectors_of([100]))[0].matches[0]
    assert (best.id, best.label) == (id, "corrected")
    assert len(index) == 69


def test_what_milvus_cannot_hold_or_do_is_refused(index, address, monkeypatch):
    with pytest.raises(kr.KSPDError, match="label may take 1,024 bytes"):
        index.add_image(picture(0, 0), "車" * 342)
    with pytest.raises(kr.KSPDError, match="--model"):
        kr.Index.open(address).query(picture(0, 0))
    with pytest.raises(kr.KSPDError, match="preset for Milvus"):
        index.rebuild(preset="ivf-pq")
    monkeypatch.setattr(store, "MAX_K", 64)
    with pytest.raises(kr.KSPDError, match="64 matches at most"):
        index.search(vectors_of([0]), 65)
    assert len(index) == 70


def test_a_large_photograph_is_kept_whole(index, tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(600, 600, 3), dtype=np.uint8)
    Image.fromarray(noise).save(file := tmp_path / "noise.png")
    assert index.image(index.add_image(file)) == file.read_bytes()


@pytest.mark.slow
def test_a_backbone_s_fitted_model_is_saved_for_the_replicas(address, pretrained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kr.Index.build(address, write_classes(tmp_path / "photos", 2, 3), image_size=64)
    replica = kr.Index.open(address, model=f"{address.rpartition('/')[2]}-model")
    assert replica.query(tmp_path / "photos/class1/0.jpg").matches[0].score == pytest.approx(1, abs=1e-3)


def test_a_killed_writer_leaves_no_wrong_class_and_the_next_one_tidies_up(index, address, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ClassMeans, "refresh", lambda classes: die(classes.count()))
        index.remove("/photos/0.jpg", label="label3")
    reader = kr.Index.open(address)
    assert "label3" not in class_sums(reader)
    assert class_sums(reader)["label0"] == (9, pytest.approx(vectors_of(range(7, 70, 7)).sum(0), abs=1e-5))

    index.remove("/photos/1.jpg")
    assert reader._store.read(lambda: reader._store._parts.classes.stale()) == set()


def test_a_slow_writer_does_not_overwrite_a_class_with_an_old_sum(index, address, write, tmp_path, monkeypatch):
    measure = ClassMeans._measure

    def overtaken(classes, labels):
        sums = measure(classes, labels)
        if labels:
            monkeypatch.setattr(ClassMeans, "_measure", measure)
            kr.Index.open(address).add(write(tmp_path / "quick.npz", [77]))
        return sums

    monkeypatch.setattr(ClassMeans, "_measure", overtaken)
    index.add(write(tmp_path / "slow.npz", [70]))
    assert class_sums(index)["label0"] == (12, pytest.approx(vectors_of(range(0, 78, 7)).sum(0), abs=1e-5))


def test_a_change_to_a_large_class_does_not_read_it_whole(address, write_classes, model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(class_means, "MOST_AVERAGED", 60)
    monkeypatch.setattr(client, "_VALUES_AT_ONCE", 40 * 16)  # So that it takes several pages.
    classes = [0] * 300 + [1] * 20
    index = kr.Index.build(address, write_classes(tmp_path / "v.npz", classes), model_folder, preset="hnsw")
    count, total = class_sums(index)["class0"]
    assert count == 300
    assert 1e-3 < np.linalg.norm(total / count - around(classes)[:300].mean(0)) < 0.2


def test_a_rebuild_that_is_killed_between_its_renames_loses_nothing(index, address, monkeypatch):
    rename = Client.rename
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Client, "rename", lambda *arguments: die(rename(*arguments)))
        index.rebuild(preset="exact")
    monkeypatch.setattr(store, "SECONDS_TO_RENAME", 0)
    assert contents(kr.Index.open(address)) == set(range(70))


def test_a_change_at_the_last_moment_of_a_rebuild_is_kept(index, address, bare, monkeypatch):
    publish = MilvusStore.publish

    def overtaken(*arguments, **options):
        monkeypatch.setattr(MilvusStore, "publish", publish)
        kr.Index.open(address).remove("/photos/0.jpg")
        publish(*arguments, **options)

    monkeypatch.setattr(MilvusStore, "publish", overtaken)
    index.rebuild(preset="exact")
    assert contents(index) == set(range(1, 70))
    pymilvus, name = bare
    assert [each for each in pymilvus.list_collections() if each.startswith(name)] == [name]


@pytest.mark.parametrize("is_undone", [False, True])
def test_a_reader_waits_out_each_rename_of_a_rebuild(is_undone, index, address, monkeypatch):
    rename, search, answers, searching = Client.rename, Partition.search, [], threading.Event()

    def renamed(self, old, new):
        rename(self, old, new)
        if new == self.name:
            answers.append(pool.submit(contents, index))
            time.sleep(0.3)

    def late(*arguments):
        monkeypatch.setattr(Partition, "search", search)
        searching.set()
        time.sleep(0.3)
        return search(*arguments)

    with ThreadPoolExecutor() as pool, kr.Index.open(address) as other:
        assert len(index) == 70
        if is_undone:  # As when a change came at the last moment.
            monkeypatch.setattr(Partition, "search", late)
            answers.append(pool.submit(contents, index))
            assert searching.wait(60)
            own = other._store._client
            own.rename(own.name, other._store._retired)
            time.sleep(0.6)
            own.rename(other._store._retired, own.name)
            assert len(other) == 70
        else:
            monkeypatch.setattr(Client, "rename", renamed)
            other.rebuild(preset="exact")
        assert [answer.result() for answer in answers] == [set(range(70))]


def test_a_search_that_a_rebuild_overtakes_begins_again(index, address, monkeypatch):
    search = Partition.search

    def overtaken(*arguments):
        monkeypatch.setattr(Partition, "search", search)
        kr.Index.open(address).rebuild(preset="exact")
        kr.Index.open(address).remove("/photos/0.jpg")
        return search(*arguments)

    monkeypatch.setattr(Partition, "search", overtaken)
    assert contents(index) == set(range(1, 70))


@pytest.mark.slow
@pytest.mark.skipif(not STANDALONE, reason="needs Milvus Standalone, which `make test-slow` installs")
def test_a_real_standalone_keeps_the_contract(repository):
    if not can_isolate():
        pytest.skip("needs a network namespace")
    contract = [
        "tests/index/test_stores.py",
        "tests/index/test_corrections.py",
        "tests/index/test_history.py",
        "tests/index/test_classes.py",
        "tests/release/test_stored.py",
    ]
    overlaps = "last_moment or rebuild_overtakes or slow_writer or killed_writer or be_replaced or kept_whole"
    tests = [*contract, "tests/index/test_milvus.py", "-k", f"(milvus and not test_milvus.py) or {overlaps}"]
    command = [sys.executable, "-m", "tests.milvus", sys.executable, "-m", "pytest", "-q", *tests]
    done = subprocess.run(command, cwd=repository, capture_output=True, text=True, timeout=2000)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout
