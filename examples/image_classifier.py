"""Classifies the handwritten digits that scikit-learn ships, with Flax NNX and Optax.

    pip install ".[examples]"
    python examples/image_classifier.py

It saves after every epoch and resumes from there. The data is the UCI set "Optical Recognition of
Handwritten Digits", by E. Alpaydin and C. Kaynak.
"""

import argparse
import csv
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx
from orbax.checkpoint import v1 as ocp
from sklearn.datasets import load_digits
from tqdm import tqdm

import jaxrebatch as jr

HELD_OUT, BATCH = 360, 64


class Classifier(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.convolution = nnx.Conv(1, 16, (3, 3), rngs=rngs)
        self.output = nnx.Linear(8 * 8 * 16, 10, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        return self.output(nnx.relu(self.convolution(images)).reshape(len(images), -1))


def augment(digit: dict, rng: np.random.Generator) -> dict:
    """Moves the image by up to a pixel, a third of the time."""
    row, column = rng.integers(3, size=2) if rng.random() < 1 / 3 else (1, 1)
    return digit | {"image": np.pad(digit["image"], 1)[row : row + 8, column : column + 8, 1:2]}


@nnx.jit
def train_step(
    model: Classifier, optimizer: nnx.Optimizer, data: dict, mask: jax.Array
) -> jax.Array:
    def loss_of(model: Classifier) -> jax.Array:
        scores = model(data["image"])
        return jr.masked_mean(
            optax.softmax_cross_entropy_with_integer_labels(scores, data["label"]), mask
        )

    loss, gradient = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradient)
    return loss


@nnx.jit
def predict(model: Classifier, images: jax.Array) -> jax.Array:
    return model(images).argmax(axis=-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--checkpoints", type=Path, default=Path("checkpoints/digits"))
    parser.add_argument("--predictions", type=Path, default=Path("predictions.csv"))
    arguments = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 8)

    digits = load_digits()
    columns = {
        "id": [f"digit-{number:04}" for number in range(len(digits.target))],
        "image": (digits.images[..., None] / 16).astype(np.float32),
        "label": digits.target,
    }
    shuffled = jr.from_arrays(columns).shuffle(seed=0)
    training = shuffled.skip(HELD_OUT).random_map(augment).batch(BATCH).distribute()
    evaluation = shuffled.take(HELD_OUT).batch(BATCH).distribute()

    model = Classifier(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)
    replicated = jax.NamedSharding(training.element_spec.mask.sharding.mesh, jax.P())
    state, done = jax.device_put(nnx.state((model, optimizer)), replicated), 0
    with ocp.training.Checkpointer(arguments.checkpoints.absolute()) as checkpointer:
        if checkpointer.latest:
            # A restored iterator tells its loader which pass comes next.
            restored = checkpointer.load_checkpointables(
                None, {"state": state, "data": iter(training)}
            )
            state, done = restored["state"], restored["data"].epoch + 1
            print(f"resuming after epoch {done}")
        nnx.update((model, optimizer), state)
        for epoch in range(done, arguments.epochs):
            batches = iter(training)
            for data, mask in (bar := tqdm(batches, f"epoch {epoch + 1}", total=len(training))):
                bar.set_postfix(loss=float(train_step(model, optimizer, data, mask)), refresh=False)
            state = nnx.state((model, optimizer))
            checkpointer.save_checkpointables(batches.step, {"state": state, "data": batches})

    rows = []
    for batch in evaluation:
        results = batch.to_host((predict(model, batch.data["image"]), batch.data["label"]))
        rows += zip(batch.host["id"], *results, strict=True)
    with arguments.predictions.open("w", newline="") as file:
        csv.writer(file).writerows([("id", "predicted", "label"), *sorted(rows)])
    accuracy = np.mean([predicted == label for _, predicted, label in rows])
    print(f"accuracy {accuracy:.3f} on {len(rows)} held-out digits, in {arguments.predictions}")


if __name__ == "__main__":
    main()
