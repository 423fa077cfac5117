"""The predictor, its head and its exports."""
