"""What only an index in Milvus has: its limits, its credentials, and writers that die or overlap."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from PIL import Image
from pymilvus import MilvusClient

import kspd_retrieval as kr
from kspd_retrieval._index.milvus import class_records, gallery
from kspd_retrieval._index.milvus.class_records import ClassRecords
from kspd_retrieval._index.milvus.collection import Collection
from kspd_retrieval._index.milvus.images import Images
from kspd_retrieval._index.milvus.layout import IMAGES, fact_row, tag
from tests.index.vectors import around, contents, vectors_of
from tests.launching import free_port
from tests.photographs import picture, write_classes


@pytest.fixture
def address(milvus):
    return milvus.new_address()


@pytest.fixture
def index(address, write, model_folder, tmp_path):
    return kr.Index.build(address, write(tmp_path / "first.npz", range(70)), model_folder)


def sums_of(address):
    sums = kr.Index.open(address)._store.read(lambda catalogue: catalogue.class_sums())
    return {label: (count, total) for label, count, total in zip(sums.labels, sums.counts, sums.totals, strict=True)}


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


def test_another_program_s_collection_is_left_alone(milvus, address, write, model_folder, tmp_path):
    client, name = MilvusClient(f"http://127.0.0.1:{milvus.port}"), address.rpartition("/")[2]
    client.create_collection(name, 16)
    with pytest.raises(kr.KSPDError, match="kspd did not make"):
        kr.Index.build(address, write(tmp_path / "v.npz", range(9)), model_folder)
    assert client.has_collection(name)


def test_a_collection_whose_vector_index_is_being_replaced_is_left_alone(
    index, milvus, address, model_folder, tmp_path
):
    client, name = MilvusClient(f"http://127.0.0.1:{milvus.port}"), address.rpartition("/")[2]
    client.release_collection(name)
    client.drop_index(name, *client.list_indexes(name))
    with pytest.raises(kr.KSPDError, match="no vector index"):
        kr.Index.build(address, tmp_path / "first.npz", model_folder)
    client.create_index(name, client.prepare_index_params("vector", index_type="FLAT", metric_type="IP"))
    assert len(kr.Index.open(address)) == 70


def test_a_build_that_another_overtakes_sends_nothing_more(address, write, model_folder, tmp_path, monkeypatch):
    send = Images.send

    def overtaken(self):
        monkeypatch.setattr(Images, "send", send)
        kr.Index.build(address, write(tmp_path / "second.npz", range(5)), model_folder)
        send(self)

    monkeypatch.setattr(Images, "send", overtaken)
    with pytest.raises(kr.KSPDError, match="Another command"):
        kr.Index.build(address, write(tmp_path / "first.npz", range(10, 20)), model_folder)
    assert contents(kr.Index.open(address)) == set(range(5))


def test_a_long_change_undoes_nothing_that_others_did_meanwhile(index, address, write, tmp_path):
    with index._store.writing() as catalogue:
        for number in (0, 1):
            (item,) = catalogue.find("path", f"/photos/{number}.jpg".encode())
            catalogue.update(item, item._replace(meta='{"seen": "yes"}'))
        other = kr.Index.open(address)
        other.add(write(tmp_path / "corrected.npz", [0], labels=["corrected"]))
        other.remove("/photos/1.jpg")
    (match,) = index.query(vectors_of([0])[0], where={"seen": "yes"}).matches
    assert (match.label, len(index), sums_of(address)["corrected"][0]) == ("corrected", 69, 1)


def test_what_milvus_cannot_hold_or_do_is_refused(index, address, monkeypatch):
    with pytest.raises(kr.KSPDError, match="label may take 1,024 bytes"):
        index.add_image(picture(0, 0), "車" * 342)
    with pytest.raises(kr.KSPDError, match="--model"):
        kr.Index.open(address).query(picture(0, 0))
    with pytest.raises(kr.KSPDError, match="index copy"):
        index.rebuild(preset="hnsw")
    monkeypatch.setattr(gallery, "MAX_K", 64)
    with pytest.raises(kr.KSPDError, match="64 matches at most"):
        index.search(vectors_of([0]), 65)
    assert len(index) == 70


def test_noise_is_shrunk_until_it_fits_its_field(index):
    noise = np.random.default_rng(0).integers(256, size=(600, 600, 3), dtype=np.uint8)
    id = index.add_image(Image.fromarray(noise))
    kept = index._store.read(lambda catalogue: catalogue.picture_of(next(catalogue.find("id", id))))
    assert 10_000 < len(kept) <= 65_535 * 3 / 4


def test_a_backbone_s_fitted_model_is_saved_for_the_replicas(address, pretrained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kr.Index.build(address, write_classes(tmp_path / "photos", 2, 3), image_size=64)
    replica = kr.Index.open(address, model=f"{address.rpartition('/')[2]}-model")
    assert replica.query(tmp_path / "photos/class1/0.jpg").matches[0].score == pytest.approx(1, abs=1e-3)


def test_an_interrupted_build_cannot_be_read_and_goes_on(address, write, model_folder, tmp_path, monkeypatch):
    data, upsert = write(tmp_path / "v.npz", range(700)), Collection.upsert

    def dying(self, partition, records):
        (die if partition == IMAGES and len(records) == 200 else upsert)(self, partition, records)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Collection, "upsert", dying)
        patch.setattr(ClassRecords, "settle", die)
        kr.Index.build(address, data, model_folder)
    with pytest.raises(kr.KSPDError, match="not finished"):
        kr.Index.open(address)
    assert contents(kr.Index.build(address, data, model_folder)) == set(range(700))
    assert {count for count, _ in sums_of(address).values()} == {100}


def test_the_next_writer_mends_the_classes_that_a_dead_one_left(index, address, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ClassRecords, "settle", die)
        index.remove(label="label3")
    assert "label3" in sums_of(address)
    monkeypatch.setattr(class_records, "ABANDONED_AFTER_SECONDS", 0)
    index.remove("/photos/0.jpg")
    assert "label3" not in sums_of(address)


def test_a_slow_writer_does_not_overwrite_a_class_with_an_old_sum(index, address, write, tmp_path, monkeypatch):
    measure = ClassRecords._measure

    def overtaken(self, labels):
        means = measure(self, labels)
        monkeypatch.setattr(ClassRecords, "_measure", measure)
        kr.Index.open(address).add(write(tmp_path / "quick.npz", [77]))
        return means

    monkeypatch.setattr(ClassRecords, "_measure", overtaken)
    index.add(write(tmp_path / "slow.npz", [70]))
    count, total = sums_of(address)["label0"]
    assert (count, total) == (12, pytest.approx(vectors_of(range(0, 78, 7)).sum(0), abs=1e-5))


def test_large_classes_and_wide_filters_are_not_read_whole(address, write_classes, model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(class_records, "MOST_AVERAGED", 60)
    monkeypatch.setattr(gallery, "MOST_SUMMED", 60)
    classes = [0] * 300 + [1] * 20 + [2] * 20
    index = kr.Index.build(address, write_classes(tmp_path / "v.npz", classes), model_folder, preset="hnsw")
    (count, total), exact = sums_of(address)["class0"], around(classes)[:300].mean(0)
    assert count == 300
    assert 1e-3 < np.linalg.norm(total / count - exact) < 0.2
    assert [r.label for r in index.search(vectors_of([0, 1]), label=["class0", "class1"])] == ["class0", "class1"]
