"""See how a language model decodes. What this module exports is the public Python API."""

from decoding.protocol import LabError
from decoding_lab.lab import Lab
from decoding_lab.records import Candidate, Message, Record, Stats, Token

__all__ = ["Candidate", "Lab", "LabError", "Message", "Record", "Stats", "Token"]
