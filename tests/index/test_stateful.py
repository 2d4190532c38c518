"""Any sequence of changes by DATA and by people, against a model of the index that is two dictionaries."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

import kspd_retrieval as kr
from tests.index.vectors import PRESETS, everything, label_of, number_of, vectors_of

NUMBERS = st.integers(0, 499)
LABELS = st.integers(0, 6).map(label_of)
VECTORS = vectors_of(range(500))


def run_machine(new_index, write, tmp_path, examples, is_exact):
    """`new_index` returns the place of an index of the images 0 to 299. Returns the share of true neighbours found."""
    recalls = []

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.place = new_index()
            self.index = kr.Index.open(self.place)
            self.listed = {number: label_of(number) for number in range(300)}  # What DATA last said.
            self.labels = dict(self.listed)  # The images that can be found.
            self.ids = {}
            self.former, self.prices = {}, {}  # The present label for each former one, and each class's column.
            self.past = {}  # All that before each change that is not undone, by the change's id.

        @contextmanager
        def changing(self):
            before = tuple(map(dict, (self.listed, self.labels, self.former, self.prices)))
            yield
            for change in self.index.history()[:1]:
                if not change["undoes"]:
                    self.past.setdefault(change["id"], before)

        @precondition(lambda self: self.past)
        @rule()
        def undo(self):
            id, (self.listed, self.labels, self.former, self.prices) = self.past.popitem()
            assert self.index.undo()["id"] == id

        @precondition(lambda self: self.labels)
        @rule(data=st.data(), new=st.integers(0, 9).map("label{}".format))
        def rename(self, data, new):
            old = data.draw(st.sampled_from(sorted(set(self.labels.values()))))
            if old == new:
                return
            with self.changing():
                assert self.index.rename(old, new) == list(self.labels.values()).count(old)
            self.labels = {number: new if label == old else label for number, label in self.labels.items()}
            self.former = {each: new if label == old else label for each, label in self.former.items() if each != new}
            self.former[old] = new
            if old in self.prices:
                self.prices.setdefault(new, self.prices.pop(old))

        @rule(label=LABELS, price=st.sampled_from("123"))
        def set_a_price(self, label, price):
            with self.changing():
                self.index.set_classes({label: {"price": price}})
            self.prices[self.former.get(label, label)] = price

        @precondition(lambda self: is_exact or len(self.labels) >= 256)  # A quantiser needs that many to train.
        @rule()
        def rebuild(self):
            self.index.rebuild()

        @rule(numbers=st.sets(NUMBERS, min_size=1, max_size=60), label=st.none() | LABELS, overwrite=st.booleans())
        def add(self, numbers, label, overwrite):
            said, count = {number: label or label_of(number) for number in sorted(numbers)}, len(self.labels)
            file = write(tmp_path / "more.npz", said, labels=[*said.values()])
            with self.changing():
                changes = self.index.add(file, overwrite=overwrite)
            for number, new_label in said.items():
                before = self.listed.get(number)
                if overwrite or self.labels.get(number) == self.former.get(before, before):
                    self.labels[number] = self.former.get(new_label, new_label)
            self.listed |= said
            assert changes.added == len(self.labels) - count

        @precondition(lambda self: self.labels)
        @rule(data=st.data(), label=LABELS)
        def relabel(self, data, label):
            number = data.draw(st.sampled_from(sorted(self.labels)))
            with self.changing():
                self.index.relabel(everything(self.index)[Path(f"/photos/{number}.jpg")].id, label)
            self.labels[number] = self.former.get(label, label)

        @precondition(lambda self: self.labels)
        @rule(data=st.data())
        def remove_an_image(self, data):
            number = data.draw(st.sampled_from(sorted(self.labels)))
            with self.changing():
                assert self.index.remove(f"/photos/{number}.jpg") == 1
            del self.labels[number]

        @precondition(lambda self: self.labels)
        @rule(data=st.data())
        def remove_a_class(self, data):
            gone = data.draw(st.sampled_from(sorted(set(self.labels.values()))))
            left = {number: label for number, label in self.labels.items() if label != gone}
            with self.changing():
                assert self.index.remove(label=gone) == len(self.labels) - len(left)
            self.labels = left

        @rule()
        def reopen(self):
            self.index = kr.Index.open(self.place)
            assert len(self.index) == len(self.labels)
            assert {number_of(match): match.label for match in everything(self.index).values()} == self.labels
            classes = self.index.classes()
            assert {each["label"]: each["meta"]["price"] for each in classes if each["meta"]} == self.prices
            assert {old: each["label"] for each in classes for old in each["former_labels"]} == self.former

        @rule(seed=st.integers(400, 600), k=st.integers(1, 30), label=st.none() | LABELS, one_per_label=st.booleans())
        def query(self, seed, k, label, one_per_label):
            (query,) = vectors_of([seed])
            scores = VECTORS @ query
            expected = sorted(
                (n for n in self.labels if self.former.get(label, label) in (None, self.labels[n])),
                key=lambda n: -scores[n],
            )
            if one_per_label:
                expected = sorted({self.labels[n]: n for n in reversed(expected)}.values(), key=lambda n: -scores[n])

            matches = self.index.query(query, k, label=label, one_per_label=one_per_label).matches
            found = list(map(number_of, matches))
            assert len(set(found)) == len(found) == len(expected[:k])
            assert [match.label for match in matches] == [self.labels[number] for number in found]
            assert [match.score for match in matches] == pytest.approx(sorted(scores[found], reverse=True), abs=1e-5)
            assert all(self.ids.setdefault(match.path, match.id) == match.id for match in matches)
            if is_exact:
                assert found == expected[:k]
            recalls.extend(number in found for number in expected[:k])

        def teardown(self):
            # Hypothesis leaves out some rules in each run, and may never pick the two that check anything.
            self.reopen()
            self.query(seed=400, k=30, label=None, one_per_label=False)

    options = settings(
        max_examples=examples, stateful_step_count=25, deadline=None, derandomize=True, phases=[Phase.generate]
    )
    run_state_machine_as_test(Machine, settings=options)
    return np.mean(recalls)


@pytest.mark.parametrize(
    "preset", [each if each in ("exact", "ivf-sq") else pytest.param(each, marks=pytest.mark.slow) for each in PRESETS]
)
def test_a_folder_agrees_with_brute_force(preset, write, model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("kspd_retrieval._index.folder.store._CHANGES_AT_LEAST", 60)  # So that snapshots fall due.
    monkeypatch.setattr("kspd_retrieval._index.folder.searcher.EXACT_UP_TO", 100)  # So that FAISS meets them.
    kr.Index.build(tmp_path / "start", write(tmp_path / "start.npz", range(300)), model_folder, preset=preset)

    def new_index():
        shutil.rmtree(tmp_path / "index", ignore_errors=True)
        return shutil.copytree(tmp_path / "start", tmp_path / "index")

    assert run_machine(new_index, write, tmp_path, examples=6, is_exact=preset == "exact") > 0.9


@pytest.mark.slow
def test_milvus_agrees_with_brute_force(milvus, write, model_folder, tmp_path):
    def new_index():
        kr.Index.build(
            address := milvus.new_address(), write(tmp_path / "v.npz", range(300)), model_folder, preset="exact"
        )
        return address

    assert run_machine(new_index, write, tmp_path, examples=4, is_exact=True) == 1
