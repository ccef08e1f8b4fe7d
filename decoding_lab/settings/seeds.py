"""Seeds that the user did not give. All are small enough to survive any JSON reader."""

import secrets
from hashlib import blake2b


def draw_seed() -> int:
    return secrets.randbelow(2**31)


def derive_seed(seed: int, index: int) -> int:
    """For a file's row, or one of a call's choices."""
    return int.from_bytes(blake2b(f"{seed} {index}".encode(), digest_size=6).digest(), "little")
