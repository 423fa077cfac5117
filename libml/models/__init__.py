"""Networks, and the classifiers built from them."""
