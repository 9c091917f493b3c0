"""Digests that do not depend on how a tensor is cut between ranks.

Each row is hashed together with its index, and the hashes are added up. Sums can be taken in any order,
so each rank hashes only what it owns. Hashing happens on the host and takes no device memory.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from reftrain.train.state import Piece

_MODULUS = 2**128


def partial_sums(pieces: Iterable[Piece]) -> Counter[str]:
    sums: Counter[str] = Counter()
    for piece in pieces:
        rows = piece.values.numpy(force=True).reshape(-1, piece.shape[-1] if len(piece.shape) > 1 else 1)
        for index, row in enumerate(rows, piece.first_row):
            hashed = hashlib.sha256(index.to_bytes(8, "little"))
            hashed.update(row.data)
            sums[piece.name] += int.from_bytes(hashed.digest()[:16], "little")
    return sums


def combine(sums_by_rank: Iterable[Counter[str]]) -> dict[str, str]:
    total = sum(sums_by_rank, Counter[str]())
    return {name: f"{total[name] % _MODULUS:032x}" for name in sorted(total)}


def digest_of_state(progress: Mapping[str, int], tensors: Mapping[str, str]) -> str:
    return hashlib.sha256(json.dumps([progress, tensors], sort_keys=True).encode()).hexdigest()[:32]


def digest_of_bytes(tensors: Iterable[Tensor]) -> str:
    hashed = hashlib.sha256()
    for tensor in tensors:
        hashed.update(tensor.view(torch.uint8).numpy(force=True).data)
    return hashed.hexdigest()[:32]
