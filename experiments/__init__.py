"""Scripts that make the figures in docs/."""
