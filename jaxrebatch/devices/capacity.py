"""How much room each shard of a ragged leaf gets."""

from collections.abc import Mapping

from jaxrebatch.elements.tree import leaf_name, setting_for

type Capacity = int | Mapping[str, int] | None


def fixed_capacity(setting: Capacity, path: str) -> int | None:
    fixed: int | None = setting_for(path, setting, None)
    return fixed


def capacity_for(setting: Capacity, path: str, current: int, need: int, longest: int) -> int:
    """The capacity for a step whose fullest shard has `need` values."""
    if (fixed := fixed_capacity(setting, path)) is not None:
        if need > fixed:
            raise ValueError(
                f"distribute: {leaf_name(path)} needs a capacity of {need} values in one shard, and "
                f"has {fixed}. Raise capacity=, leave it out so that it grows, or truncate the rows."
            )
        return fixed
    if current and need <= current:
        return current
    # Each growth compiles the step again, so it leaves room for chance, or for two long rows. A
    # multiple of 16 keeps every shard aligned.
    return -(-max(need + max(need // 8, 2 * longest), current + current // 4, 1) // 16) * 16
