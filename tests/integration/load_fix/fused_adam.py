"""The load fix on Transformer Engine's own FusedAdam. It is a script because the emulator takes over its process."""

from unittest.mock import Mock

import torch

from reftrain import emulator, load_fix

MOMENTS = ("exp_avg", "exp_avg_sq")


def new_adam(dtype=torch.float32):
    from transformer_engine.pytorch.optimizers import FusedAdam

    return FusedAdam([ones(), ones()], exp_avg_dtype=dtype, exp_avg_sq_dtype=dtype)


def ones(size=8):
    return torch.ones(size, device="cuda")


def parameters_of(adam):
    return adam.param_groups[0]["params"]


def load(adam, tensors):
    """Hands over the two moments of two parameters, and gives what Adam then holds."""
    state = {index: dict(zip(MOMENTS, tensors[2 * index : 2 * index + 2], strict=True)) for index in range(2)}
    with load_fix._keeping_its_state(adam):
        adam.load_state_dict({**adam.state_dict(), "state": state | {"of no parameter": {}}})
    assert adam.state.pop("of no parameter") == {}
    return [adam.state[parameter][name] for parameter in parameters_of(adam) for name in MOMENTS]


def assert_apart(tensors):
    for tensor in tensors:
        tensor.add_(1)
    assert all(torch.equal(tensor, ones() + 1) for tensor in tensors), tensors


def separate_tensors_are_adopted_and_then_kept():
    adam, tensors = new_adam(), [ones() for _ in range(4)]
    for _ in range(2):
        assert all(held is given for held, given in zip(load(adam, tensors), tensors, strict=True))


def shared_tensors_are_copied():
    assert_apart(load(new_adam(), [ones()] * 4))

    shared = ones()
    assert_apart(load(new_adam(), [shared[:] for _ in range(4)]))

    buffer = ones(32)
    assert_apart([*load(new_adam(), buffer.chunk(4)), *buffer.chunk(4)])

    adam = new_adam()
    assert_apart([*load(adam, parameters_of(adam) * 2), *parameters_of(adam)])

    tensors, first, second = [ones() for _ in range(4)], new_adam(), new_adam()
    assert_apart(load(first, tensors) + load(second, tensors))

    adam, shared = new_adam(), ones()
    adam.state.update({parameter: dict.fromkeys(MOMENTS, shared) for parameter in parameters_of(adam)})
    assert_apart(load(adam, [shared] * 4))


def what_others_set_on_it_runs_and_stays():
    for name in load_fix._ADAM_METHODS:
        adam = new_adam()
        theirs = Mock(wraps=getattr(adam, name))
        setattr(adam, name, theirs)
        load(adam, [ones() for _ in range(4)])
        with load_fix._keeping_its_state(adam):
            adam.get_unscaled_state(parameters_of(adam)[0], "exp_avg")
        assert theirs.called, name
        assert {key: vars(adam)[key] for key in vars(adam).keys() & load_fix._ADAM_METHODS} == {name: theirs}

    adam = new_adam()
    with load_fix._keeping_its_state(adam):
        adam.state_dict = dict
        del adam.load_state_dict
    assert adam.state_dict is dict


def a_hook_that_comes_during_a_load_sees_the_state_and_bf16_still_loads():
    adam, seen = new_adam(torch.bfloat16), []
    load(adam, [ones() for _ in range(4)])
    parameter = parameters_of(adam)[0]
    with load_fix._keeping_its_state(adam):
        read = adam.get_unscaled_state(parameter, "exp_avg").fill_(3)
    assert read.dtype == torch.bfloat16
    adam.register_load_state_dict_pre_hook(lambda _, saved: seen.extend(saved["state"][0]))
    load(adam, [ones() for _ in range(4)])
    with load_fix._keeping_its_state(adam):
        adam.set_scaled_state(parameter, "exp_avg", read)
    assert (seen, adam.state[parameter]["exp_avg"].tolist()) == ([*MOMENTS], [3] * 8)


def values_that_are_read_straight_into_the_state_dict_are_loaded():
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        adam = new_adam(dtype)
        load(adam, [ones() / 1000 for _ in range(4)])
        with load_fix._keeping_its_state(adam):
            saved = adam.state_dict()
            saved["state"][0]["exp_avg"].fill_(2)
            adam.load_state_dict(saved)
        assert torch.allclose(adam.get_unscaled_state(parameters_of(adam)[0], "exp_avg").float(), 2 * ones()), dtype


if __name__ == "__main__":
    emulator.install()
    separate_tensors_are_adopted_and_then_kept()
    shared_tensors_are_copied()
    values_that_are_read_straight_into_the_state_dict_are_loaded()
    assert load_fix.left_out() == []
    what_others_set_on_it_runs_and_stays()
    a_hook_that_comes_during_a_load_sees_the_state_and_bf16_still_loads()
