"""Taking weights out of a PyTorch model, by a table of names."""

import numpy as np


def randomised(model):
    """In inference, with no weight left at 0 or 1, where its misuse would not show."""
    random = np.random.default_rng(0)
    for parameter in model.requires_grad_(False).parameters():
        parameter.copy_(parameter.new_tensor(random.normal(0, 0.4, parameter.shape)))
    return model.eval()


def renamed(module, names, prefix=""):
    """`names` maps each weight of ours to one of `module`, or to several that ours joins.

    PyTorch's kernels are (outputs, inputs), so all are transposed.
    """
    state = module.state_dict()
    return {
        prefix + ours: np.concatenate([state[name].numpy().T for name in theirs.split()], axis=-1)
        for ours, theirs in names.items()
    }


def of_blocks(blocks, names):
    """The same for each block of a `TransformerStack`."""
    each = [renamed(block, names, f"block_{n}/") for n, block in enumerate(blocks)]
    return {name: x for weights in each for name, x in weights.items()}
