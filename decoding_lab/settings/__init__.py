"""What a user can ask for: each setting, its range, and where it applies."""
