"""Scoring: the sets that are compared, the tables, and the verdict after training. metrics.py has the formulas."""
