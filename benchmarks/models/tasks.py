"""What one step of each task is."""

import copy

import torch

from anynorm._torch.benchmark.steps import Step, Workload

NEW_TOKENS = 8


def whole_model(model, x):
    """The step that `anynorm.benchmark` times, with backward if the model is in training mode."""
    return Workload(model, (x,), {}).step(model)


@torch.no_grad()
def decoding(model, prompt):
    """Each step decodes one fixed token. The prompt before them is not timed."""
    start = getattr(model, "_orig_mod", model)(prompt).cache

    def steps():
        while True:
            # Cropping the cache would change its strides, and so compile the model once more.
            cache = copy.deepcopy(start)
            for token in prompt[0, :NEW_TOKENS].tolist():
                yield model(torch.tensor([[token]]), cache=cache).logits

    return Step(torch.no_grad()(steps().__next__))


# Each takes a model and its input, and returns a `Step`, which gives the output.
TASKS = {"training": whole_model, "inference": whole_model, "decoding": decoding}
