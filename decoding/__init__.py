"""The decoding algorithms. Internal: they know tokens and logits, and nothing of text or models."""
