"""Files, tables, threads and progress."""
