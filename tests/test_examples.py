import os
import re
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT


def command(script, *arguments):
    return [sys.executable, str(script), *map(str, arguments)]


def run(script, *arguments, cwd, succeeds=True):
    environment = {k: v for k, v in os.environ.items() if k != "JAX_NUM_CPU_DEVICES"}
    done = subprocess.run(
        command(script, *arguments),
        cwd=cwd,
        env=environment,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert (done.returncode == 0) == succeeds, done.stderr
    return done.stdout if succeeds else done.stderr


def losses(output):
    return list(map(float, re.findall(r"loss (\d+\.\d+)", output)))


def test_training_that_is_killed_ends_with_the_same_parameters(tmp_path):
    script = shutil.copy(ROOT / "examples/train.py", tmp_path)
    whole = run(script, "--checkpoints", "whole", cwd=tmp_path)
    assert losses(whole)[-1] < losses(whole)[0] / 2
    with subprocess.Popen(
        command(script), cwd=tmp_path, stdout=subprocess.PIPE, text=True
    ) as victim:
        next(line for line in victim.stdout if line.startswith("step  100"))
        victim.kill()
    resumed = run(script, cwd=tmp_path)
    assert re.match("resumed at step 1[05]0 ", resumed)
    assert resumed.splitlines()[-2:] == whole.splitlines()[-2:]


def test_training_on_a_users_text(tmp_path):
    text = "".join(f"línea {n}\r\n\r\n" for n in range(30))
    (tmp_path / "notes.txt").write_bytes(text.encode("utf-8-sig"))
    (tmp_path / "wide.txt").write_bytes(text.encode("utf-16"))
    assert "over 3 rows" in run(ROOT / "examples/train.py", "notes.txt", cwd=tmp_path)
    assert "wide.txt is not UTF-8" in run(
        ROOT / "examples/train.py", "wide.txt", cwd=tmp_path, succeeds=False
    )


@pytest.mark.parametrize("name", ["packed_language_model", "recommender", "graph_network"])
def test_the_loss_falls(name, tmp_path):
    first, *_, last = losses(run(ROOT / f"examples/{name}.py", cwd=tmp_path))
    assert last < 0.7 * first


def test_the_classifier_resumes_and_writes_each_prediction_once(tmp_path):
    script = ROOT / "examples/image_classifier.py"
    run(script, "--epochs", 2, cwd=tmp_path)
    resumed = run(script, "--epochs", 12, cwd=tmp_path)
    assert "resuming after epoch 2" in resumed
    assert float(re.search(r"accuracy (\S+) on 360", resumed)[1]) > 0.9
    _, *lines = (tmp_path / "predictions.csv").read_text().splitlines()
    assert len({line.split(",")[0] for line in lines}) == len(lines) == 360


def test_four_hosts_resume_on_two(tmp_path):
    assert "the batches are the same" in run(ROOT / "examples/multihost.py", cwd=tmp_path)
