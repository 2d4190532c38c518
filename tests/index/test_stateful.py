import shutil

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

import kspd_retrieval as kr
from tests.index.vectors import PRESETS, contents, label_of, number_of, vectors_of

NUMBERS = st.integers(0, 499)


@pytest.mark.parametrize("preset", PRESETS)
def test_any_sequence_of_changes_agrees_with_brute_force(preset, write, model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("kspd_retrieval._index.folder.writing._CHANGES_AT_LEAST", 60)  # So that snapshots fall due.
    kr.Index.build(tmp_path / "start", write(tmp_path / "start.npz", range(300)), model_folder, preset=preset)
    folder, everything, recalls = tmp_path / "index", vectors_of(range(500)), []

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            shutil.rmtree(folder, ignore_errors=True)
            self.index, self.held, self.ids = (
                kr.Index.open(shutil.copytree(tmp_path / "start", folder)),
                set(range(300)),
                {},
            )

        @rule(numbers=st.sets(NUMBERS, min_size=1, max_size=60))
        def add(self, numbers):
            assert self.index.add(write(tmp_path / "more.npz", sorted(numbers))).added == len(numbers - self.held)
            self.held |= numbers

        @precondition(lambda self: self.held)
        @rule(data=st.data(), whole_label=st.booleans())
        def remove(self, data, whole_label):
            number = data.draw(st.sampled_from(sorted(self.held)))
            gone = {n for n in self.held if label_of(n) == label_of(number)} if whole_label else {number}
            count = (
                self.index.remove(label=label_of(number)) if whole_label else self.index.remove(f"/photos/{number}.jpg")
            )
            assert count == len(gone)
            self.held -= gone

        @rule()
        def reopen(self):
            self.index = kr.Index.open(folder)
            assert (len(self.index), contents(self.index)) == (len(self.held), self.held)

        @rule(seed=st.integers(400, 600), k=st.integers(1, 30), only=st.none() | NUMBERS, one_per_label=st.booleans())
        def query(self, seed, k, only, one_per_label):
            scores, label = everything @ (query := vectors_of([seed])[0]), only and label_of(only)
            expected = sorted((n for n in self.held if not label or label_of(n) == label), key=lambda n: -scores[n])
            if one_per_label:
                expected = sorted({label_of(n): n for n in reversed(expected)}.values(), key=lambda n: -scores[n])
            matches = self.index.query(query, k, label=label or None, one_per_label=one_per_label).matches
            found = [number_of(match) for match in matches]
            assert len(set(found)) == len(found) == len(expected[:k])
            assert set(found) <= self.held
            assert [match.score for match in matches] == pytest.approx(sorted(scores[found], reverse=True), abs=1e-5)
            assert all(self.ids.setdefault(m.path, m.id) == m.id and m.label == label_of(number_of(m)) for m in matches)
            if preset == "exact" or label:
                assert found == expected[:k]
            recalls.extend(n in found for n in expected[:k])

    run_state_machine_as_test(
        Machine, settings=settings(max_examples=8, stateful_step_count=25, deadline=None, derandomize=True)
    )
    assert np.mean(recalls) > 0.9
