"""Embeddings that were computed elsewhere, as items."""
