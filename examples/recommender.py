"""A click model whose features are ragged lists of ids. No row is padded."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxrebatch as jr

USERS, ITEMS, TAGS, WIDTH = 20_000, 200, 20, 8
jax.config.update("jax_num_cpu_devices", 8)


def made_up_clicks() -> dict:
    """Users click on an item that is mostly tagged with the genre of most of their history."""
    rng = np.random.default_rng(0)
    taste, genre = rng.integers(2, size=(2, USERS))

    def ids(kinds: np.ndarray, lengths: np.ndarray, count: int) -> jr.Ragged:
        odd = kinds.repeat(lengths) ^ (rng.random(lengths.sum()) < 0.1)
        return jr.Ragged.from_lengths(2 * rng.integers(count // 2, size=len(odd)) + odd, lengths)

    return {
        "history": ids(taste, rng.lognormal(2, 1, USERS).astype(int), ITEMS),  # Some are empty.
        "tags": ids(genre, rng.integers(2, 6, USERS), TAGS),
        "clicked": taste == genre,
    }


def loss_of(tables: dict, data: dict, mask: jax.Array) -> jax.Array:
    user, item = (data[name].with_values(tables[name][data[name].values]).mean() for name in tables)
    score = (user * item).sum(axis=-1)
    return jr.masked_mean(jax.nn.softplus(jnp.where(data["clicked"], -score, score)), mask)


@jax.jit
def train_step(tables: dict, data: dict, mask: jax.Array) -> tuple[dict, jax.Array]:
    loss, gradient = jax.value_and_grad(loss_of)(tables, data, mask)
    return jax.tree.map(lambda value, slope: value - 20.0 * slope, tables, gradient), loss


tables = {
    "history": 0.3 * jax.random.normal(jax.random.key(0), (ITEMS, WIDTH)),
    "tags": 0.3 * jax.random.normal(jax.random.key(1), (TAGS, WIDTH)),
}
loader = jr.from_arrays(made_up_clicks()).shuffle().batch(512).distribute()
for epoch in range(4):
    losses = []
    for data, mask in loader:
        tables, loss = train_step(tables, data, mask)
        losses.append(float(loss))
    print(
        f"epoch {epoch}: loss {np.mean(losses):.3f}, {data['history'].capacity} ids of room per device"
    )
