"""The run folder, its predictions, its stored classifier and its exports."""
