"""The training methods. `base` defines the step, `loop` runs it, and a method is a subclass."""
