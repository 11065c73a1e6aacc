"""Seeds that depend on what is drawn, never on what was drawn before."""

import hashlib


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed that is the same for the same parts on every machine."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1
