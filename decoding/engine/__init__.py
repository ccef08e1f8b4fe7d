"""Runs many answers at once: jobs, the scheduler and the prefix cache."""
