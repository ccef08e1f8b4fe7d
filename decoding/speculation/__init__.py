"""The parts of speculative decoding: who drafts, how many tokens, and how they are judged."""
