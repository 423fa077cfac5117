"""Devices, workers, and starting TensorFlow."""
