"""One module for each thing that a user does, and what they share."""
