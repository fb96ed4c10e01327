"""Real processes, with a collective in every step. Scenarios share launches, to save time."""

import collections

import numpy as np
import pytest
import scenarios as s
from cluster import launch
from helpers import listed

import jaxrebatch as jr

pytestmark = pytest.mark.xdist_group("hosts")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("hosts")


@pytest.fixture(scope="module")
def two(folder):
    names = "keys_left uneven_files few_files repeated_files own_rows any_order longest_rows mixing"
    names += " mismatches raising two_loaders by_hand leading"
    return launch([getattr(s, name) for name in names.split()], 2, folder, devices=2)


@pytest.fixture(scope="module")
def four(folder):
    return launch([s.few_files, s.own_rows, s.replicas, s.save_elastic], 4, folder, devices=2)


def merged(hosts):
    """Each step's rows from all hosts, which must take the same steps and count the same rows."""
    found = []
    for step in zip(*hosts, strict=True):
        found.append([row for _, rows in step for row in rows])
        assert {count for count, _ in step} == {len(found[-1])} != {0}
    return found


def records(hosts):
    return sorted(row for step in merged(hosts) for row in step)


def test_uneven_files_give_each_record_once_without_a_hang(two):
    found = [records(hosts) for hosts in zip(*two["uneven_files"], strict=True)]
    assert found == [list(range(13)), list(range(13)), [10, 11, 12], []]


def test_hosts_that_place_steps_early_do_not_wait_for_each_other(two):
    found = [records(hosts) for hosts in zip(*two["leading"], strict=True)]
    assert found == [list(range(200))] * 2


@pytest.mark.parametrize("cluster", ["two", "four"])
def test_few_files_are_divided_evenly(cluster, request):
    for hosts in zip(*request.getfixturevalue(cluster)["few_files"], strict=True):
        assert records([steps for steps, _ in hosts]) == list(range(240))
        assert max(calls for _, calls in hosts) <= 1.1 * 240 / len(hosts)


def test_records_of_small_and_large_files_come_equally_often(two):
    for hosts in zip(*two["repeated_files"], strict=True):
        assert collections.Counter(records(hosts)) == dict.fromkeys(range(13), 40)


@pytest.mark.parametrize("cluster", ["two", "four"])
def test_each_host_reads_only_its_rows(cluster, request):
    hosts = request.getfixturevalue(cluster)["own_rows"]
    assert merged([host["steps"] for host in hosts]) == listed(
        jr.range(1003).shuffle().map(np.negative).batch(64)
    )
    assert all(
        host["policy"] == "rows" and host["calls"] <= 1.1 * 1003 / len(hosts) for host in hosts
    )
    assert merged([host["short"] for host in hosts]) == [list(range(8)), list(range(8, 15))]


def test_stages_that_count_give_the_one_host_output(two, folder):
    for found in two["any_order"]:
        assert [steps for _, steps in found] == [listed(dataset) for dataset in s.orderings()]
        assert [policy for policy, _ in found] == ["rows", "whole"] * 8
    assert "skip(n=3) counts the elements of a stream" in (folder / "log-0").read_text()


def test_hosts_agree_on_capacities_and_padded_lengths(two):
    first, second = two["longest_rows"]
    assert [policy for policy, *_ in first] == ["rows", "rows"] + ["source"] * 4
    for (_, shapes, ours), (_, their_shapes, theirs) in zip(first, second, strict=True):
        assert shapes == their_shapes
        assert sorted(row.count(1) for row in records([ours, theirs])) == [1, 1, 2, 5, 5, 7, 300]
    assert first[1][1] == [[4, 300], [4, 7]]
    assert first[1][2][0][1] == [[1] * 5 + [-1] * 295] * 2


def test_each_host_sees_both_sources_of_a_mix(two):
    for host in two["mixing"]:
        assert all(0.3 < np.mean([rows for _, rows in steps]) < 0.7 for steps in host)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("seed", "host 0 has shuffle(seed=0) where host 1 has shuffle(seed=1)"),
        ("files", "host 0 has read_text("),
        ("position", "differ in their step"),
        ("dtype", 'leaf "x" has rows of shape () and dtype int32'),
        ("shape", 'leaf "x" has rows of shape (1,)'),
        ("structure", "key1"),
    ],
)
def test_hosts_that_differ_all_raise_before_the_first_batch(two, name, message):
    for host in two["mismatches"]:
        taken, kind, text = host[name]
        assert (taken, kind) == (0, "ValueError") and message in text


def test_a_host_that_raises_is_named_by_the_others(two):
    (other, drifted), (failing, _) = two["raising"]
    assert failing == [10, "AssertionError", "record 41 is torn"]
    assert other[:2] == [10, "HostError"] and "host 1 failed" in other[2] and "torn" in other[2]
    assert drifted[:2] == [2, "ValueError"] and "rows of shape (1,)" in drifted[2]


def test_a_training_and_an_evaluation_loader_live_together(two):
    for number, hosts in enumerate(zip(*two["two_loaders"], strict=True)):
        assert records([training for training, _ in hosts]) == list(
            range(12 * number, 12 * number + 12)
        )
        assert records([evaluation for _, evaluation in hosts]) == list(range(7))


def test_agreement_leaves_no_keys(two):
    assert two["keys_left"] == [[], []]


def test_sharding_by_hand(two):
    hosts = two["by_hand"]
    assert merged([host["whole"] for host in hosts]) == [[1, 3], [5, 7], [9]]
    assert merged([host["rest"] for host in hosts]) == [[5, 7], [9]]
    assert [host["own"] for host in hosts] == [[], [[5, 7], [9]]]
    for policy in ("off", "auto"):
        loader = jr.range(11).shard(2, 0).take(0).batch(2).distribute(policy=policy)
        with pytest.raises(ValueError, match=r"same layout"):
            iter(loader).set_state([host["state"] for host in hosts])


def test_replicas_hold_identical_bytes_on_any_mesh(four):
    for hosts in zip(*four["replicas"], strict=True):
        digests = collections.defaultdict(list)
        for host in hosts:
            for key, found in host["shards"].items():
                digests[key] += found
        assert all(len(set(found)) == 1 for found in digests.values())
        assert max(map(len, digests.values())) > 1 and len({host["steps"] for host in hosts}) == 1
        reported = sorted(row for host in hosts for row in host["reported"])
        assert reported == [[n, str(n), [n] * (n % 3)] for n in range(13)]


@pytest.mark.parametrize("hosts", [1, 2, 3])
def test_a_checkpoint_of_four_hosts_restores_on_fewer(four, folder, hosts):
    saved = four["save_elastic"]
    assert [host["written"] for host in saved] == [4] * 4
    rest = {name: steps[3:] for name, steps in saved[0]["expected"].items()}
    assert len(rest["lanes"]) > 3
    if hosts == 1:
        found = [s.restore_elastic(0, folder)]
    else:
        found = launch([s.restore_elastic], hosts, folder)["restore_elastic"]
    assert found == [[rest, rest]] * hosts


def test_a_state_needs_the_lanes_that_the_host_runs(four):
    states = [host["state"] for host in four["save_elastic"]]
    assert [list(state["lanes"]) for state in states] == [["0"], ["1"], ["2"], ["3"]]
    batches = iter(s.elastic()["lanes"])
    with pytest.raises(ValueError, match=r"needs lane 1 of 4"):
        batches.set_state(states[0])
    batches.set_state(states)
    assert s.gathered(batches) == four["save_elastic"][0]["expected"]["lanes"][3:]


def test_a_killed_host_is_named_and_the_job_goes_on_without_it(tmp_path):
    errors = launch([s.one_host_dies], 3, tmp_path, survivors=[0, 2])["one_host_dies"]
    assert all("distribute: host 1 did not answer within 5 s" in error for error in errors)
    found = launch([s.after_the_death], 2, tmp_path)["after_the_death"]
    assert found == [[[24, 27, 25, 28, 26, 29], [30, 33, 31, 34, 32, 35]]] * 2
