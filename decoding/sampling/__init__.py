"""From a model's logits to the tokens of an answer, and the trace of how they were chosen."""
