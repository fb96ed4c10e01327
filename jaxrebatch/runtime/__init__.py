"""Running a plan: cursors, threads and workers, timing, and iterators with their state."""
