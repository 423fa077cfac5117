"""The labeling app: a project on disk, a model that follows it, and the server of its page."""
