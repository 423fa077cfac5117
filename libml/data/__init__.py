"""Datasets: listing, hashing, decoding, benchmark files and batch sampling."""
