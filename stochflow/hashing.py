"""Fingerprints of values, which name cached results, and seeds that are made from them."""

import hashlib
from collections.abc import Iterable

import numpy as np
import torch


def digest(*parts: object) -> str:
    """A fingerprint of arrays, tensors and plain values, and of dictionaries, lists and tuples of them."""
    sha = hashlib.sha256()
    for part in parts:
        if isinstance(part, torch.Tensor):
            part = part.detach().cpu().numpy()
        if isinstance(part, np.ndarray):
            sha.update(f"{part.shape}{part.dtype}".encode())
            sha.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
        elif isinstance(part, dict | list | tuple):
            sha.update(digest(*(part.items() if isinstance(part, dict) else part)).encode())
        else:
            sha.update(f"{part!r};".encode())
    return sha.hexdigest()[:16]


def digest_in_pieces(shape: tuple[int, ...], pieces: Iterable[torch.Tensor]) -> str:
    """The `digest` of a float32 tensor of that shape, from its values in order."""
    sha = hashlib.sha256(f"{shape}float32".encode())
    for piece in pieces:
        sha.update(piece.contiguous().numpy().data)
    return sha.hexdigest()[:16]


def seed_from(*parts: object) -> int:
    """A seed that depends on its parts alone, such as (seed, step): no random state then needs saving."""
    return int(digest(*parts), 16) >> 1
