"""Applies the rules to a plan, in order."""

from collections.abc import Callable
from typing import NamedTuple

from jaxrebatch.optimize import rules
from jaxrebatch.stages.options import Options
from jaxrebatch.stages.stage import Stage, outline_plan


class Rule(NamedTuple):
    rewrite: Callable[[Stage], Stage]  # Its name is the field of `Options` that switches it.
    by_default: bool

    def is_on(self, options: Options) -> bool:
        chosen: bool | None = getattr(options, self.rewrite.__name__)
        return self.by_default and options.apply_default_optimizations if chosen is None else chosen


RULES = (
    Rule(rules.noop_elimination, by_default=True),
    Rule(rules.rebatch_fusion, by_default=True),
    Rule(rules.map_vectorization, by_default=False),
    Rule(rules.map_and_batch_fusion, by_default=True),
    Rule(rules.gather_fusion, by_default=True),
)


class Optimized(NamedTuple):
    plan: Stage
    fired: list[str]


def optimize(plan: Stage, options: Options) -> Optimized:
    fired = []
    for rule in RULES:
        if rule.is_on(options) and (rewritten := plan.rewrite(rule.rewrite)) is not plan:
            plan = rewritten
            fired.append(rule.rewrite.__name__)
    return Optimized(plan, fired)


def running_plan(plan: Stage, options: Options) -> Stage:
    """The optimized plan. It is kept with `plan`, for later iterators and indexing."""
    if options not in plan.optimized:
        running = optimize(plan, options).plan
        plan.optimized[options] = None if running is plan else running  # No cycle to collect.
    return plan.optimized[options] or plan


def explain(plan: Stage) -> str:
    running, fired = optimize(plan, plan.options)
    sections = {
        "Plan as written": outline_plan(plan),
        "Plan that runs": outline_plan(running),
        "Rules that fired": fired or ["none"],
    }
    return "\n".join("\n  ".join([f"{title}:", *lines]) for title, lines in sections.items())
