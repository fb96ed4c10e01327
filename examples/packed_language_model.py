"""A tiny transformer on packed rows. Attention never crosses from one document into another."""

from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np

import jaxrebatch as jr

LENGTH, WIDTH = 96, 32
jax.config.update("jax_num_cpu_devices", 8)


def tokenize(line: str) -> dict[str, np.ndarray]:
    tokens = np.frombuffer(f"\n{line}".encode(), np.uint8)
    return {"inputs": tokens[:-1], "targets": tokens[1:]}


def loss_of(params: dict, data: dict[str, jr.Packed], mask: jax.Array) -> jax.Array:
    tokens, segments, positions = data["inputs"]
    hidden = params["token"][tokens] + params["position"][positions]
    query, key, value = (hidden[:, :, None] @ weights for weights in params["attention"])
    same_document = segments[:, None, :, None] == segments[:, None, None, :]
    hidden += jax.nn.dot_product_attention(query, key, value, mask=same_document, is_causal=True)[
        :, :, 0
    ]
    scores = jax.nn.log_softmax(hidden @ params["output"])
    losses = -jnp.take_along_axis(scores, data["targets"].values[..., None], axis=-1)[..., 0]
    return jr.masked_mean(losses, mask[:, None] & (segments > 0))


@jax.jit
def train_step(params: dict, data: dict[str, jr.Packed], mask: jax.Array) -> tuple[dict, jax.Array]:
    loss, gradient = jax.value_and_grad(loss_of)(params, data, mask)
    return jax.tree.map(lambda value, slope: value - 2.0 * slope, params, gradient), loss


lines = [line.strip() for line in "\n".join(topics.values()).splitlines() if line.strip()]
rows = jr.from_elements(lines).shuffle().map(tokenize).pack(LENGTH, overlong="split")
shapes = {
    "token": (256, WIDTH),
    "position": (LENGTH, WIDTH),
    "attention": (3, WIDTH, WIDTH),
    "output": (WIDTH, 256),
}
params = {
    name: 0.1 * jax.random.normal(jax.random.key(n), shape)
    for n, (name, shape) in enumerate(shapes.items())
}

for step, (data, mask) in enumerate(rows.batch(32).distribute()):
    params, loss = train_step(params, data, mask)
    if step % 20 == 0:
        print(
            f"step {step:3}: loss {loss:.3f}, rows {jnp.mean(data['inputs'].segment_ids > 0):.1%} full"
        )
