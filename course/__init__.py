"""Five assignments that mark themselves. `python -m course OUT` writes a student's copy of the repository."""
