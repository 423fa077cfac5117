"""The papers' tables: their cells, their published values, and running them."""
