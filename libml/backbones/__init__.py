"""Pretrained backbones, the encoders that run them, and the cache of their embeddings."""
