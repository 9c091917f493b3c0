"""A stand-in with the shape of Megatron's entry script."""

from megatron.training.training import pretrain

if __name__ == "__main__":
    pretrain()
