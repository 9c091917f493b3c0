from collections import Counter
from dataclasses import replace
from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from reftrain.subjects.reference.ledger import count_elements
from reftrain.trainer.model.parameters import parameters
from reftrain.trainer.parallel.layout import plan_buckets
from tests.helpers import scenario_spec
from tests.unit.seeds import seeded

SPEC = scenario_spec()
PARAMETERS = parameters(SPEC.model)


@seeded(40)
@given(st.sampled_from([1, 2, 4, 8]), st.integers(1, 5), st.integers(1, 100_000))
def test_every_row_has_one_owner_and_quantized_rows_are_owned_in_bands(expert_parallel, replicas, bucket_elements):
    ranks, owners = expert_parallel * replicas, Counter()
    parallel = replace(SPEC.parallel, ranks=ranks, expert_parallel=expert_parallel, bucket_elements=bucket_elements)
    for rank in range(ranks):
        for bucket in plan_buckets(PARAMETERS, parallel, rank):
            assert bucket.shape[0] == sum(slot.rows.stop - slot.rows.start for slot in bucket.slots), "padding"
            for slot in bucket.shard_slots():
                count = slot.rows.stop - slot.rows.start
                owners.update((slot.parameter.name, slot.first_row + row) for row in range(count))
                assert not slot.parameter.quantizable or slot.first_row % 32 == count % 32 == 0
    assert owners == Counter((parameter.name, row) for parameter in PARAMETERS for row in range(parameter.rows))


@seeded(40)
@given(
    sizes=st.fixed_dictionaries({name: st.integers(1, 300) for name in ("hidden", "ffn", "vocab")}),
    layers=st.integers(1, 4),
    dense=st.booleans(),
    replicas=st.integers(1, 7),
    bucket_elements=st.integers(1, 200_000),
)
def test_any_models_shards_are_the_ledgers_and_differ_by_a_band_at_most(
    sizes, layers, dense, replicas, bucket_elements
):
    model, split = replace(SPEC.model, **sizes, layers=layers, moe=None if dense else SPEC.model.moe), 1 if dense else 2
    parallel = replace(SPEC.parallel, ranks=split * replicas, expert_parallel=split, bucket_elements=bucket_elements)
    for rank in range(parallel.ranks):
        buckets = plan_buckets(parameters(model), parallel, rank)
        owned = sum((bucket.shard.stop - bucket.shard.start) * bucket.kind.width for bucket in buckets)
        assert owned == count_elements(replace(SPEC, model=model, parallel=parallel), rank).shard
        for bucket in buckets:
            bands = [-(-(stop - start) // 32) for start, stop in pairwise(bucket.cuts)]
            assert max(bands) - min(bands) <= 1


def test_the_scenario_has_even_uneven_and_empty_shards():
    buckets = plan_buckets(PARAMETERS, replace(SPEC.parallel, ranks=4, expert_parallel=2), 0)
    cuts = {bucket.kind.name: bucket.cuts for bucket in buckets}
    assert cuts["layers.0.mlp.fc1"] == (0, 128, 256)
    assert cuts["layers.0.attention.qkv"] == (0, 32, 96, 128, 192)
    assert cuts["layers.0.attention.projection"] == (0, 0, 32, 32, 64)


def test_initial_values():
    values = {one.name: next(one.initial_rows(1, 0, one.rows))[1] for one in PARAMETERS}
    assert (values["final_norm"] == 1).all()
    assert 0.019 < values["layers.0.mlp.fc1"].std() < 0.021
    assert 0.009 < values["layers.0.mlp.fc2"].std() < 0.011
    assert (values["embedding"] != values["head"]).all()
