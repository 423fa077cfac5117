"""Learning from few labels on fixed embeddings, in NumPy and SciPy. No TensorFlow."""
