"""Dividing a dataset into shards without devices, under tf.data's policy names."""

from jaxrebatch.optimize.division import IndivisibleError
from jaxrebatch.stages.selection import Select
from jaxrebatch.stages.shuffle import keep_selection
from jaxrebatch.stages.stage import Share, Stage

POLICIES = ("auto", "file", "data", "off")


def auto_shard(plan: Stage, share: Share, policy: str) -> Stage:
    if policy == "off":
        return plan
    if policy != "data":
        try:
            return _by_file(plan, share)
        except IndivisibleError as error:
            if policy == "file":
                raise ValueError(f'auto_shard: {error}. Use policy="data".') from None
    return every_nth(plan, share)


def every_nth(stage: Stage, share: Share) -> Stage:
    return keep_selection(Select((stage,), "shard", start=share.index, step=share.count))


def _by_file(stage: Stage, share: Share) -> Stage:
    if (divided := stage.divided(share, whole_files=True)) is not None:
        return divided
    if stage.lists_files and (stage.length or 0) >= share.count:
        return every_nth(stage, share)
    if not stage.inputs:
        raise IndivisibleError(stage, f"does not read {share.count} or more files")
    if stage.counts_elements and not stage.hidden:
        raise IndivisibleError(stage, "counts elements, and each shard would count its own")
    return stage.with_inputs([_by_file(source, share) for source in stage.inputs])
