"""Trains a small model to predict the next byte of a text, on ragged rows over 8 CPU devices.

    python examples/train.py [TEXT_FILE]

Stop it at any time. Started again, it goes on from its last checkpoint and ends the same.
"""

import argparse
import hashlib
import sys
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
from orbax.checkpoint import v1 as ocp

import jaxrebatch as jr

CONTEXT, WIDTH, LONGEST_ROW = 4, 64, 120
BATCH, SAVE_EVERY = 64, 50


def read_rows(file: Path | None) -> jr.Ragged:
    """The bytes of each line that is not blank. Long lines make several rows."""
    try:
        text = file.read_text(encoding="utf-8-sig") if file else "\n".join(topics.values())
    except OSError as error:
        sys.exit(f"Cannot read {file}: {error.strerror}.")
    except UnicodeDecodeError as error:
        sys.exit(f"{file} is not UTF-8 text ({error}). Save it as UTF-8.")
    # A line that occurs twice would be in both splits.
    lines = dict.fromkeys(line.strip().encode() for line in text.split("\n"))
    rows = [line[i : i + LONGEST_ROW] for line in lines for i in range(0, len(line), LONGEST_ROW)]
    if len(rows) < 2:
        sys.exit(f"{file} has too little text: training and evaluation need a line each.")
    return jr.Ragged.from_lengths(np.frombuffer(b"".join(rows), np.uint8), list(map(len, rows)))


def initial_params() -> dict[str, jax.Array]:
    return {
        "embedding": 0.3 * jax.random.normal(jax.random.key(0), (CONTEXT, 256, WIDTH)),
        "output": jnp.zeros((WIDTH, 256)),
    }


def byte_losses(params: dict[str, jax.Array], rows: jr.DeviceRagged) -> jax.Array:
    """The loss of each byte, given the few before it in its row. Shape [shards, capacity]."""
    values, positions = rows.values.astype(jnp.int32), rows.positions()
    hidden = sum(
        params["embedding"][back - 1][jnp.where(positions >= back, jnp.roll(values, back, 1), 0)]
        for back in range(1, CONTEXT + 1)
    )
    scores = jax.nn.log_softmax(jax.nn.relu(hidden) @ params["output"])
    return -jnp.take_along_axis(scores, values[..., None], axis=-1)[..., 0]


@jax.jit
def train_step(params: dict[str, jax.Array], rows: jr.DeviceRagged) -> tuple[dict, jax.Array]:
    def loss_of(params: dict[str, jax.Array]) -> jax.Array:
        return jr.masked_mean(byte_losses(params, rows), rows.value_mask())

    loss, gradient = jax.value_and_grad(loss_of)(params)
    return jax.tree.map(lambda value, slope: value - 2.0 * slope, params, gradient), loss


@jax.jit
def row_losses(params: dict[str, jax.Array], rows: jr.DeviceRagged) -> jax.Array:
    return rows.with_values(byte_losses(params, rows)).sum()


def evaluate(params: dict[str, jax.Array], loader: jr.Loader) -> str:
    """Counts every held-out byte once, whatever the batch size and the number of devices."""
    results = [b.to_host((row_losses(params, b.data), b.data.lengths)) for b in loader]
    losses, lengths = map(np.concatenate, zip(*results, strict=True))
    return f"{losses.sum() / lengths.sum():.4f} over {len(lengths)} rows, {lengths.sum()} bytes"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text", nargs="?", type=Path, help="UTF-8 text (default: Python's manual)")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--checkpoints", type=Path, default=Path("checkpoints"))
    arguments = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 8)

    rows = read_rows(arguments.text)
    shuffled, held_out = jr.from_arrays(rows).shuffle(seed=0), max(1, len(rows) // 10)
    training = shuffled.skip(held_out).repeat(arguments.epochs).batch(BATCH).distribute()
    evaluation = shuffled.take(held_out).batch(BATCH).distribute()

    replicated = jax.NamedSharding(training.element_spec.mask.sharding.mesh, jax.P())
    params, batches = jax.device_put(initial_params(), replicated), iter(training)
    folder = arguments.checkpoints.absolute() / hashlib.sha256(rows.values).hexdigest()[:12]
    keep = ocp.training.preservation_policies.LatestN(2)
    with ocp.training.Checkpointer(
        folder, preservation_policy=keep, cleanup_tmp_directories=True
    ) as checkpointer:
        if checkpointer.latest:
            restored = checkpointer.load_checkpointables(None, {"params": params, "data": batches})
            params = restored["params"]
            print(f"resumed at step {batches.step} from {folder}")
        print(f"held-out loss {evaluate(params, evaluation)}, on {jax.device_count()} devices")
        for data, _ in batches:
            params, loss = train_step(params, data)
            if batches.step % SAVE_EVERY == 0 or batches.step == len(training):
                checkpointer.save_checkpointables(batches.step, {"params": params, "data": batches})
                print(f"step {batches.step:4} of {len(training)}: loss {loss:.4f}", flush=True)
    print(f"held-out loss {evaluate(params, evaluation)}")
    print(
        "parameters",
        hashlib.sha256(
            b"".join(map(np.ndarray.tobytes, jax.device_get([*params.values()])))
        ).hexdigest()[:16],
    )


if __name__ == "__main__":
    main()
