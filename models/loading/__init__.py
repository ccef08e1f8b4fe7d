"""From a model's name to a runner: its files, its adapters, and the hardware that it must fit."""
