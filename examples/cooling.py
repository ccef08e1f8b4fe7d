"""A processor with state. It is a class, so each answer gets an object of its own."""

import torch


class Cooling:
    """Starts an answer hot, and cools towards the lane's own temperature."""

    def __init__(self, start: float = 2.0, half_life: float = 8.0) -> None:
        self.excess = start - 1
        self.decay = 0.5 ** (1 / half_life)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        heat = 1 + self.excess
        self.excess *= self.decay  # this is called once for each token
        return scores / heat


PROCESSORS = {"cooling": Cooling}
