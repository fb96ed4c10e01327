"""A graph network. Each graph lies whole on one device, so messages never leave it."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxrebatch as jr

WIDTH = 16
jax.config.update("jax_num_cpu_devices", 8)
mesh = jax.make_mesh((jax.device_count(),), ("data",))


def made_up_graph(_: int, rng: np.random.Generator) -> dict:
    """The label is how far apart neighbours are, which no node shows on its own."""
    nodes = rng.normal(size=(rng.integers(3, 20), 1))
    edges = rng.integers(len(nodes), size=(rng.integers(1, 30), 2))
    return {"nodes": nodes, "edges": edges, "label": np.abs(np.diff(nodes[edges, 0])).mean()}


@jax.shard_map(mesh=mesh, in_specs=(jax.P(), jax.P("data"), jax.P("data")), out_specs=jax.P("data"))
def predict(params: dict, nodes: jr.DeviceRagged, edges: jr.DeviceRagged) -> jax.Array:
    # Edges number nodes within their graph. The graph's offset turns that into a place in the shard.
    first_nodes = nodes.offsets().at[edges.row_ids()].get(mode="clip")
    ends = nodes.values[0, :, 0].at[edges.values + first_nodes[..., None]].get(mode="clip")
    messages = jax.nn.relu(ends @ params["message"])
    return edges.with_values(messages).mean() @ params["readout"]


@jax.jit
def train_step(params: dict, data: dict, mask: jax.Array) -> tuple[dict, jax.Array]:
    def loss_of(params: dict) -> jax.Array:
        errors = predict(params, data["nodes"], data["edges"]) - data["label"]
        return jr.masked_mean(errors**2, mask)

    loss, gradient = jax.value_and_grad(loss_of)(params)
    return jax.tree.map(lambda value, slope: value - 0.1 * slope, params, gradient), loss


graphs = jr.range(500).random_map(made_up_graph).cache()
loader = graphs.shuffle().batch(64, ragged=["nodes", "edges"]).distribute(mesh)
with jax.set_mesh(mesh):
    params = {
        "message": 0.5 * jax.random.normal(jax.random.key(0), (2, WIDTH)),
        "readout": jnp.zeros(WIDTH),
    }
    for epoch in range(8):
        losses = []
        for data, mask in loader:
            params, loss = train_step(params, data, mask)
            losses.append(float(loss))
        print(f"epoch {epoch}: loss {np.mean(losses):.4f}")
