"""Data, augmentation and networks. Nothing here knows of flags or of `fixmatch_boss`."""
