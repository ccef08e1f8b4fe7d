"""What is made of records: figures, comparisons, and commands that repeat a run."""
