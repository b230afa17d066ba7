import networkx as nx
import numpy as np
import pandas as pd
import pytest
import torch

from tests import oracle
from voi_torch import KLTerm, SquaredTerm, VoIAggregator, aggregate, evaluate_partition

NAMES = list("abcdef")
CYCLE = pd.DataFrame(np.kron(np.roll(np.eye(3), 1, axis=1), np.full((2, 2), 0.5)), NAMES, NAMES)
SHUFFLED = CYCLE.loc[list("fcaebd"), list("bdface")]


def groups(result):
    return [result.members(group) for group in range(result.n_groups)]


@pytest.mark.parametrize("counts", [False, True])
def test_a_result_answers_in_the_names_of_the_table(counts):
    result = aggregate(SHUFFLED * (40 if counts else 1), 3, counts=counts)

    assert result.states == tuple("fcaebd")
    assert groups(result) == [["f", "e"], ["c", "d"], ["a", "b"]]
    assert result.phi.tolist() == [[0, 0, 1], [1, 0, 0], [0, 1, 0]]


def test_plain_states_are_numbers_and_a_batch_gives_nested_lists():
    result = aggregate(np.stack([CYCLE, SHUFFLED[SHUFFLED.index]]), 3)

    assert result.states == range(6)
    assert result.members(0) == [[0, 1], [0, 3]]
    with pytest.raises(ValueError, match="group must be from 0 to 2"):
        result.members(3)


@pytest.mark.parametrize("counts", [False, True])
def test_the_cliques_of_a_graph_are_its_groups(counts):
    graph = nx.relabel_nodes(nx.barbell_graph(4, 0), dict(enumerate("hgfedcba")))

    assert groups(aggregate(graph, 2, counts=counts)) == [list("hgfe"), list("dcba")]


def test_weights_and_partitions_are_matched_by_name():
    P, weights = oracle.random_chain(6, 0)
    frame, labels = pd.DataFrame(P, NAMES, NAMES).loc[list("fcaebd")], [0, 1, 1, 2, 0, 2]
    psi, given = oracle.one_hot(labels), pd.Series(weights, NAMES)
    earlier = evaluate_partition(CYCLE, labels)
    regions = {**{name: "xyz"[i] for name, i in zip(NAMES, labels, strict=True)}, "g": "w"}

    for partition in (pd.Series(labels, NAMES), regions, pd.DataFrame(psi, NAMES), earlier):
        result = evaluate_partition(frame, partition, weights=given)
        assert groups(result) == [["a", "e"], ["c", "b"], ["f", "d"]]
        assert result.distortion == pytest.approx(oracle.distortion(P, weights, psi))


def test_a_start_keeps_its_numbering_when_the_states_come_in_another_order():
    expected = [["a", "b"], ["c", "d"], ["f", "e"]]
    module = VoIAggregator(6, 3)
    first = module.fit(CYCLE, 3)

    assert groups(aggregate(SHUFFLED, 3, start=first)) == expected
    assert groups(module.fit(SHUFFLED, 3, warm_start=True)) == expected
    assert module(["a", "f"]).argmax(-1).tolist() == [0, 2]
    assert module.step(CYCLE, 50.0).labels.tolist() == [0, 0, 1, 1, 2, 2]
    with pytest.raises(ValueError, match="last fit lacks the state 'z'"):
        module.step(CYCLE.rename(index={"a": "z"}, columns={"a": "z"}), 1.0)


def test_a_loaded_module_takes_its_names_back():
    first, second = VoIAggregator(6, 3), VoIAggregator(6, 3)
    first.fit(SHUFFLED, 3)
    second.fit(CYCLE, 3)

    second.load_state_dict(first.state_dict())

    assert second.states == range(6)
    second.states = first.states
    assert torch.equal(second(NAMES), first(NAMES))


def test_terms_are_matched_by_name():
    sizes = pd.DataFrame({"size": [0, 0, 0, 9, 9, 9]}, NAMES, dtype="Float64")
    kinds = pd.DataFrame([[1, 0]] * 3 + [[0, 1]] * 3, NAMES).loc[list("fcaebd")]

    result = aggregate([SquaredTerm(sizes), KLTerm(kinds)], 2)

    assert groups(result) == [list("abc"), list("def")]
    assert result.distortion == pytest.approx(0, abs=1e-12)
