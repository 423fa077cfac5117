"""Advice and self-contained HTML pages, computed from a run's data without file access."""
