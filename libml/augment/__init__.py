"""Batched augmentation as tensor code that XLA can compile."""
