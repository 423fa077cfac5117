"""The HTTP endpoint of a finished run."""
