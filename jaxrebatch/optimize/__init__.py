"""Rewrites of plans: the optimizer's rules, and the division of a plan among hosts."""
