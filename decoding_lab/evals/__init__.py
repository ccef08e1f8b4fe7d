"""Quality under a setting, measured through the engine's own code."""
