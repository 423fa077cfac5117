"""Per-modality code: listing, hashing, decoding, rendering and augmenting images and texts."""
