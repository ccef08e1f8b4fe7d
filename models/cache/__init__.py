"""The KV cache: where keys and values are stored, and the positions that they have."""
