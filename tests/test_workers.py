import concurrent.futures
import itertools
import logging
import os
import queue
import re
import signal
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from helpers import (
    as_stream,
    block_sizes,
    eventually,
    listed,
    notes,
    python_command,
    restored,
    run_python,
    state_after,
    until_error,
)

import jaxrebatch as jr
from jaxrebatch.runtime import tuning
from jaxrebatch.runtime.crews import Crew
from jaxrebatch.runtime.pacing import Pacer


def in_processes(dataset, fn, **arguments):
    return dataset.map(fn, workers=2, executor="process", **arguments)


@pytest.mark.parametrize("form", [lambda ds: ds, as_stream])
def test_batches_and_state_do_not_depend_on_the_workers(form):
    def build(workers, executor="thread"):
        noisy = jr.range(34).random_map(
            lambda x, rng: x + rng.random(), workers=workers, executor=executor
        )
        return form(noisy).batch(16)

    expected, state = listed(build(0)), state_after(build(2), 1)
    assert list(map(len, expected)) == [16, 16, 2]
    with concurrent.futures.ThreadPoolExecutor(3) as own:
        for arguments in [(1,), (2,), (5,), ("auto",), (2, "process"), (0, own)]:
            assert listed(build(*arguments)) == expected
            assert state_after(build(*arguments), 1) == state
            assert listed(restored(build(*arguments), state)) == expected[1:]


@pytest.mark.parametrize(
    "source", [jr.range(40), as_stream(jr.range(40)), jr.from_generator(lambda: range(40))]
)
def test_all_workers_run_at_once_even_without_batches(source):
    running, all_in = set(), threading.Event()

    def meet(x):
        running.add(threading.current_thread())
        if len(running) == 4:
            all_in.set()
        all_in.wait(0.1)
        return x

    assert listed(source.map(meet, workers=4)) == list(range(40))
    assert len(running) == 4


def test_the_threads_option_limits_workers():
    names = jr.range(99).map(lambda _: time.sleep(0.001) or threading.get_ident(), workers=8)
    assert len(set(names.with_options(jr.Options(threads=2)))) <= 2


@pytest.mark.parametrize("workers", [0, 4])
def test_reading_ahead_stays_within_the_memory_budget(workers):
    made = itertools.count()
    rows = jr.range(10**6).map(lambda _: np.full(1 << 18, next(made), np.int32), workers=workers)
    with iter(rows.prefetch(1000).with_options(jr.Options(memory_budget=32 << 20))) as iterator:
        iterator.skip(1)
        for _ in range(100):
            next(iterator)
        time.sleep(0.3)
        assert next(made) <= 100 + 32


def test_processes_start_once_and_see_only_the_cpu():
    script = """
        import os
        import jax.numpy as jnp

        class BadRecord(Exception):
            def __init__(self, number, *, why):
                super().__init__(f"{number}: {why}")
                self.number = number

        def look(x):
            if x == 40:
                raise BadRecord(int(x), why="torn")
            seen = os.environ["JAX_PLATFORMS"], os.environ["CUDA_VISIBLE_DEVICES"]
            return os.getpid(), (*seen, jnp.ones(1).device.platform)

        before = dict(os.environ)
        dataset = jr.range(41).map(look, workers=2, executor="process")
        found = [x for epoch in range(3) for x in dataset.take(40)]
        pids = {pid for pid, _ in found}
        print(len(pids) <= 2, os.getpid() in pids, {seen for _, seen in found}, os.environ == before)
        try:
            list(dataset)
        except BadRecord as error:
            print(error, error.number, "in look" in str(error.__cause__))
    """
    output = run_python(script, env={"JAX_PLATFORMS": "", "CUDA_VISIBLE_DEVICES": "0"})
    assert output == "True False {('cpu', '', 'cpu')} True\n40: torn 40 True\n"


def test_a_large_source_reaches_process_workers():
    records = list(np.arange(40_000.0).reshape(100, 400))
    dataset = jr.from_source(records, workers=2, executor="process").batch(10)
    np.testing.assert_array_equal(np.concatenate(list(dataset)), records)


def test_an_error_from_a_process_keeps_its_type_note_and_traceback():
    delivered, error = until_error(in_processes(jr.range(99), lambda x: 1 // (50 - int(x))))
    assert (len(delivered), type(error)) == (50, ZeroDivisionError)
    assert "map(fn=<lambda>) at element 50" in notes(error)
    assert "in <lambda>" in "".join(traceback.format_exception(error))


def test_a_killed_worker_is_an_error_and_the_iterator_can_go_on(tmp_path):
    def die_once(x):
        if x == 20 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return x

    iterator = iter(in_processes(jr.range(40), die_once))
    delivered, error = until_error(iterator)
    assert "map(fn=die_once" in str(error) and "worker process was killed" in str(error)
    assert delivered + listed(iterator) == list(range(40))


def test_annotations_that_only_a_type_checker_knows_reach_no_process():
    script = """
        import dataclasses, functools, typing
        if typing.TYPE_CHECKING:
            from nowhere import Row

        @dataclasses.dataclass
        class Scale:
            factor: Row
            def __call__(self, row: Row) -> Row:
                return row * self.factor

        class Pair(typing.NamedTuple):
            first: Row
            second: list[Row]

        def logged(fn):
            return functools.wraps(fn)(lambda *rows, **more: fn(*rows, **more))

        @logged
        def total(row: Row, *, start: Row = 1) -> Row:
            return total(row - 1) + row if row else start

        def pair(row: Row) -> Row:
            return Pair(Scale(2)(row), total(row))

        for row in jr.range(2, 4).map(pair, workers=1, executor="process"):
            print(*row, type(row) is Pair)
    """
    assert run_python(script).splitlines() == ["4 4 True", "6 7 True"]


@pytest.mark.skipif(sys.version_info < (3, 15), reason="it has no lazy imports")
def test_lazy_imports_reach_processes():
    script = """
        lazy import statistics
        lazy import xml.dom.minidom
        lazy from fractions import Fraction

        def describe(n):
            tag = xml.dom.minidom.parseString("<a/>").firstChild.tagName
            return f"{tag} {statistics.mean([Fraction(int(n)), 0])}"

        print(*jr.range(1, 3).map(describe, workers=1, executor="process"))
    """
    assert run_python(script) == "a 1/2 a 1\n"


def test_what_cannot_be_pickled_says_so():
    lock = threading.Lock()
    with pytest.raises(TypeError, match=r'map.*function cannot be pickled.*executor="thread"'):
        list(in_processes(jr.range(3), lambda x: lock and x))
    with pytest.raises(TypeError, match=r"result cannot be pickled"):
        list(in_processes(jr.range(3), lambda _: threading.Lock()))


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_run_leaves_no_worker_and_no_shared_memory(ending):
    script = """
        import gc, signal, time
        gc.disable()  # Python drops an interrupt that lands in JAX's collection callback.
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
        for x in jr.range(9).repeat().map(lambda x: time.sleep(0.01), workers=2, executor="process"):
            print(flush=True)
    """
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(python_command(script), **streams, start_new_session=True) as run:
        try:
            run.stdout.readline()
            children = psutil.Process(run.pid).children(recursive=True)
            (os.killpg if ending == signal.SIGINT else os.kill)(run.pid, ending)
            run.wait(30)
        finally:
            run.kill()

    def is_gone(child):
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert len(children) >= 2
    eventually(lambda: all(map(is_gone, children)))
    assert not list(Path("/dev/shm").glob(f"*loky-{run.pid}-*"))


@pytest.mark.parametrize("run", [{}, {"batched": True}, {"workers": 2, "executor": "process"}])
def test_skipped_errors_are_reported_and_later_stages_still_raise(run, caplog):
    def parse(x):
        if np.isin(x, [2, 5, 6]).any():
            raise ValueError("bad record")
        return x

    def check(x):
        assert x < 9
        return x

    iterator = iter(jr.range(12).map(parse, skip_errors=3, **run).map(check))
    with caplog.at_level(logging.WARNING, "jaxrebatch"):
        delivered, error = until_error(iterator)
    assert (delivered, type(error)) == ([0, 1, 3, 4, 7, 8], AssertionError)
    assert iterator.stats().skipped == len(caplog.records) == 3
    assert "bad record" in caplog.text and "element 5" in caplog.text

    strict = jr.range(12).map(parse, skip_errors=2, **run)
    delivered, error = until_error(restored(strict, state_after(strict, 3)))
    assert delivered == [4] and "skip_errors=2 is used up" in notes(error)


def test_vectorize_compiles_a_bounded_number_of_times():
    traces = []

    def scale(element):
        traces.append(1)
        return {"x": element["x"] * 2, "norm": jnp.abs(element["x"]).sum()}

    dataset = jr.from_arrays({"x": np.arange(60_000).reshape(-1, 3)}).map(scale, vectorize=True)
    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("data",))):
        for size in (1, 7, 100, 999, 20_000):
            batch = dataset.batch(size)[0]
            assert batch["norm"].tolist() == [9 * row + 3 for row in range(size)]
    assert len(traces) <= 6
    assert listed(jr.range(2).batch(2).rebatch([2, 0]).map(jnp.negative, vectorize=True)) == [
        [0, -1],
        [],
    ]


@pytest.mark.parametrize(
    ("source", "fn", "message"),
    [
        (jr.range(9), lambda x: x if x > 2 else -x, "cannot trace.*Leave vectorize=True out"),
        (jr.from_arrays({"s": ["a"]}), dict, 'leaf "s" is of dtype object'),
        (jr.from_arrays({"r": [[1], []]}), dict, 'leaf "r" is ragged'),
        (jr.from_arrays({"id": [2**32]}), dict, 'leaf "id" holds 4294967296'),
    ],
)
def test_what_vectorize_cannot_run_says_why(source, fn, message):
    _, error = until_error(source.map(fn, vectorize=True))
    error_text = f"{error} {notes(error)}"
    assert "map(fn=" in error_text
    assert re.search(message, error_text)


def tuned(seconds_for, cpu_seconds, most=64):
    """The worker counts that the tuner goes through, for tasks that take `seconds_for(workers)`."""
    tuner, clock, counts = tuning.WorkerTuner(most), 0.0, []
    for _ in range(500):
        workers = tuner.workers
        for _ in range(max(workers, 1)):
            tuner.record(workers, 1, clock, seconds_for(workers), cpu_seconds)
        clock += seconds_for(workers)
        counts.append(workers)
    return counts


def test_auto_workers_fill_the_cores_unless_that_gains_nothing(monkeypatch):
    monkeypatch.setattr(tuning, "usable_cores", lambda: 4)
    assert tuned(lambda _: 0.005, 0.005)[-1] == 4
    assert tuned(lambda _: 0.005, 0.00001)[-1] == 64
    assert tuned(lambda _: 0.005, 0.00001, most=6)[-1] == 6
    holding_the_gil = tuned(lambda workers: 0.005 * max(workers, 1), 0.005)
    assert holding_the_gil.count(0) > 0.95 * len(holding_the_gil)


def test_auto_workers_stay_when_the_whole_machine_slows_down(monkeypatch):
    monkeypatch.setattr(tuning, "usable_cores", lambda: 2)
    tuner, clock = tuning.WorkerTuner(64), 0.0
    for _ in range(900):
        seconds = 0.01 if (workers := tuner.workers) else 0.005
        assert workers == 2 or clock < 0.05
        for _ in range(max(workers, 1)):
            tuner.record(workers, 1, clock, seconds, seconds)
        clock += seconds


def test_blocks_of_a_reader_that_keeps_up_stay_short():
    pacer = Pacer(16 << 20, autotune=True)
    for _ in range(20):
        size = pacer.wanted(1, eager=True)
        pacer.record(size, size, size, seconds=size * 0.001, idle=size * 0.004)
    assert size == 4


@pytest.mark.parametrize(
    ("seconds", "row_bytes", "least", "most"),
    [
        (lambda n: 1e-8 * n, 8, 65536, 65536),
        (lambda n: 1e-4 * n, 8, 80, 160),
        (lambda n: 0.01 * n, 8, 1, 1),
        (lambda n: 1e-8 * n, 1 << 20, 1, 16),
        (lambda n: 0.02 + 1e-5 * n, 8, 1000, 10_000),
    ],
    ids=["cheap", "slow", "very slow", "large", "high latency"],
)
def test_blocks_start_at_one_and_grow_while_cheap(seconds, row_bytes, least, most):
    pacer, sizes = Pacer(16 << 20, autotune=True), []
    for _ in range(40):
        sizes.append(size := pacer.wanted(1, eager=True))
        pacer.record(size, size, size * row_bytes, seconds(size))
    assert sizes[0] == 1
    assert least <= sizes[-1] <= most


def test_a_large_block_keeps_its_size_through_a_few_slow_turns():
    pacer, sizes = Pacer(16 << 20, autotune=True), []
    for turn in range(40):
        sizes.append(size := pacer.wanted(1, eager=True))
        pacer.record(size, size, size << 10, 0.06 if turn % 4 and turn > 20 else 3e-7 * size)
    assert set(sizes[20:]) == {8192}
    pacer.record(size, size, size << 10, 1.0)
    assert pacer.size < 256


def test_stats_name_the_bottleneck():
    def slow(x):
        time.sleep(0.02)
        return x

    iterator = iter(jr.range(24).map(int).map(slow).batch(8).distribute())
    list(iterator)
    stats = iterator.stats()
    assert stats.bottleneck == "map(fn=slow, into_batch=True)"
    assert [row.rows for row in stats.stages] == [24] * 5
    assert 0 < stats.wait_fraction <= 1
    assert "Bottleneck: map(fn=slow" in str(stats) and "batch(size=8)" in str(stats)


def test_stages_show_in_profiler_traces(tmp_path):
    with jax.profiler.trace(tmp_path):
        list(jr.range(64).shuffle(seed=41).batch(8).distribute())
    (trace,) = tmp_path.rglob("*.xplane.pb")
    assert b"jaxrebatch.shuffle(seed=41)" in trace.read_bytes()


def test_notebook_views_keep_users_text_as_text():
    def fn(x):
        return x

    fn.__name__ = "<script>alert(1)</script>"
    loader = jr.from_arrays({"<b>": [[1], []]}).map(fn).batch(2, ragged=["<b>"]).distribute()
    iterator = iter(loader)
    list(iterator)
    for view in (jr.range(2).map(fn), loader, iterator.stats()):
        page = view._repr_html_()
        assert "&lt;script&gt;" in page and "<script>" not in page and "<b>" not in page


def test_auto_workers_may_change_their_mind_at_any_time(monkeypatch):
    counts = itertools.cycle([2, 2, 0, 3, 0, 0])
    monkeypatch.setattr(
        tuning.WorkerTuner, "record", lambda tuner, *_: setattr(tuner, "workers", next(counts))
    )
    with block_sizes(3), iter(jr.range(7).repeat().map(int, workers="auto")) as iterator:
        assert list(itertools.islice(iterator, 700)) == list(range(7)) * 100


def test_blocks_do_not_outgrow_their_work_while_results_wait():
    sizes, submit = [], Crew.submit

    def record(crew, work, source, rows):
        sizes.append(len(rows))
        return submit(crew, work, source, rows)

    dataset = jr.range(99).repeat().map(lambda x: time.sleep(0.005) or x, workers=64).batch(8)
    with mock.patch.object(Crew, "submit", record):
        assert len(list(itertools.islice(dataset, 300))) == 300
    assert max(sizes) <= 4096


def test_a_child_process_that_used_process_workers_can_exit():
    script = """
        import multiprocessing
        code = "import jaxrebatch as jr; print(sum(jr.range(4).map(int, executor='process')))"
        child = multiprocessing.get_context("spawn").Process(target=exec, args=(code, {}))
        child.start()
        child.join(60)
        print(child.exitcode)
        child.kill()
    """
    assert run_python(script).split() == ["6", "0"]


@pytest.mark.parametrize(("workers", "ahead"), [(2, 0), (0, 100), (2, 100)])
@pytest.mark.parametrize(
    "group",
    [
        lambda ds: ds.batch(12),
        lambda ds: ds.shuffle(buffer_size=12).batch(12),
        lambda ds: ds.pack(12, window=12).map(lambda row: row.values),
    ],
)
def test_a_generator_is_read_ahead_in_blocks_that_hold_back_no_batch(group, workers, ahead):
    permits, sizes = queue.SimpleQueue(), set()

    def generate():
        for start in range(0, 240, 12):
            yield from ([n] for n in range(start, start + 12))
            permits.get(timeout=20)

    def noted(rows):
        sizes.add(len(rows))
        return rows

    source = jr.from_generator(generate).map(noted, batched=True, workers=workers)
    found = []
    for batch in group(source.prefetch(ahead)):
        found += batch.ravel().tolist()
        permits.put(None)
    assert sorted(found) == list(range(240))
    assert max(sizes) > 1
