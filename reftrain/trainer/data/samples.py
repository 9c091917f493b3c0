"""Cutting a corpus into training samples, in Megatron's order."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from reftrain.config.spec import Spec
from reftrain.errors import InputError
from reftrain.trainer.data.corpus import Corpus, builtin_corpus, open_corpus

# A schedule written for a real corpus would need gigabytes of order for the built-in one, so that repeats.
_BUILTIN_PERIOD = 2**20


@dataclass(frozen=True)
class Part:
    """The documents of one share of --split, and how many samples are wanted from them."""

    corpus: Corpus
    documents: range
    wanted: int
    seq_length: int

    @cached_property
    def tokens(self) -> int:
        return self.corpus.count_tokens(self.documents)

    def epochs(self) -> int:
        return -(-(self.wanted * self.seq_length + 1) // self.tokens)

    def samples_in(self, epochs: int) -> int:
        return (epochs * self.tokens - 1) // self.seq_length

    def order_bytes(self) -> int:
        """Whole epochs are shuffled, however few of their samples are wanted."""
        samples = self.samples_in(self.epochs())
        return self.epochs() * len(self.documents) * 16 + samples * (4 if samples < 2**32 else 8)


class Samples:
    """Shuffled documents form one stream, which is cut into samples that are shuffled in turn."""

    def __init__(self, part: Part, seed: int, vocabulary: int) -> None:
        self._corpus, self._seq_length, self._vocabulary = part.corpus, part.seq_length, vocabulary
        epochs, samples_in = part.epochs(), part.samples_in
        documents = np.tile(np.arange(part.documents.start, part.documents.stop, dtype=np.int32), epochs)
        order = np.arange(samples_in(epochs), dtype=np.min_scalar_type(samples_in(epochs)))
        # A last epoch that is only partly needed is shuffled apart, so the full ones are all seen first.
        apart = epochs > 1 and part.wanted - samples_in(epochs - 1) < int(0.8 * samples_in(1))
        random = np.random.RandomState(seed)
        for ids, last_epoch in ((documents, -len(part.documents)), (order, samples_in(epochs - 1))):
            for section in np.split(ids, [last_epoch] if apart else []):
                random.shuffle(section)
        self._documents, self._order = documents, order
        self._ends = np.cumsum(part.corpus.lengths[documents], dtype=np.int64)

    def _sample(self, index: int) -> NDArray[np.int64]:
        position = int(self._order[index % len(self._order)]) * self._seq_length
        stop, pieces = position + self._seq_length + 1, []
        while position < stop:
            slot = int(np.searchsorted(self._ends, position, side="right"))
            document = self._corpus.document(int(self._documents[slot]))
            offset = position - int(self._ends[slot]) + len(document)
            pieces.append(document[offset : offset + stop - position])
            position += len(pieces[-1])
        return np.concatenate(pieces, dtype=np.int64)

    def batch(self, first: int, count: int) -> NDArray[np.int64]:
        """`count` rows of seq_length + 1 tokens: inputs and labels overlap."""
        batch = np.stack([self._sample(index) for index in range(first, first + count)])
        if (outside := batch[(batch < 0) | (batch >= self._vocabulary)]).size:
            raise InputError(
                f"{self._corpus.name} holds token {outside[0]}, outside the vocabulary of {self._vocabulary}: "
                "check --tokenizer-model or --vocab-size"
            )
        return batch


def split_corpus(spec: Spec) -> dict[str, Part]:
    """The parts that this run would read, keyed train, validation and test. They may be empty."""
    data = spec.data
    corpus = open_corpus(data.path) if data.path else builtin_corpus(data.tokens, data.seq_length, spec.seed)
    per_evaluation = data.eval_iters * data.global_batch
    wanted = {
        "train": data.train_samples,
        "validation": (spec.iterations // data.eval_interval + 1) * per_evaluation,
        "test": per_evaluation,
    }
    cuts = [round(share * len(corpus.lengths)) for share in accumulate(data.split, initial=0.0)]
    return {
        name: Part(corpus, range(*cut), count if data.path else min(count, _BUILTIN_PERIOD), data.seq_length)
        for (name, count), share, cut in zip(wanted.items(), data.split, pairwise(cuts), strict=True)
        if count and share
    }


def check_parts(parts: dict[str, Part], room_bytes: int) -> list[str]:
    """Refuse what cannot be trained on, and return notes on what cannot be evaluated."""
    notes = []
    for name, part in parts.items():
        if not part.tokens:
            empty = f"--split leaves none of the {len(part.corpus.lengths):,} documents for the {name} set"
            if name == "train":
                raise InputError(empty)
            notes.append(f"{empty}, so it is not evaluated")
            continue
        if (order_bytes := part.order_bytes()) > room_bytes:
            size = f"whose order would take {order_bytes / 2**30:,.0f} GiB on each rank"
            if part.epochs() == 1:
                raise InputError(
                    f"the {name} set of {part.corpus.name} has {part.samples_in(1):,} samples, {size}: "
                    "raise --seq-length, or lower its share of --split"
                )
            raise InputError(
                f"{part.wanted:,} {name} samples are {part.epochs():,} epochs of {part.corpus.name}, {size}: "
                "lower --train-samples or --train-iters"
            )
    return notes
