"""Diagnostics, active learning and audit statistics."""
