"""What turns tokens into logits. Internal: it knows no decoding mode."""
