"""The cost of a call on tiny tensors, against `torch.nn.functional`, in microseconds."""

import timeit

import torch

import anynorm

CALLS = {
    "`layer_norm`, (1, 1, 576)": "f.layer_norm(token, (576,), wide, wide_bias)",
    "`rms_norm`, (1, 1, 576)": "f.rms_norm(token, (576,), wide, 1e-6)",
    "`batch_norm`, eval, (2, 16, 4, 4)": "f.batch_norm(image, mean, var, weight, bias)",
    "`batch_norm`, training, (2, 16, 4, 4)": "f.batch_norm(image, mean, var, weight, bias, True)",
}
ROUNDS, CALLS_PER_ROUND = 300, 40


def main():
    torch.set_num_threads(1)  # A second thread only slows calls this small.
    sizes = {"wide": 576, "wide_bias": 576, "weight": 16, "bias": 16}
    names = {name: torch.nn.Parameter(torch.randn(size)) for name, size in sizes.items()}
    names |= {"token": torch.randn(1, 1, 576), "image": torch.randn(2, 16, 4, 4)}
    names |= {"mean": torch.zeros(16), "var": torch.ones(16)}
    print("| Call | anynorm, µs | PyTorch, µs | With grad: anynorm, µs | With grad: PyTorch, µs |")
    print("|---" * 5 + "|")
    for name, statement in CALLS.items():
        cells = [name]
        for grad in (False, True):
            torch.set_grad_enabled(grad)
            scopes = [names | {"f": f} for f in (anynorm, torch.nn.functional)]
            torch.testing.assert_close(*(eval(statement, scope) for scope in scopes))
            timers = [timeit.Timer(statement, globals=scope) for scope in scopes]
            # The best of many short rounds is one that no other process interrupted.
            rounds = [[timer.timeit(CALLS_PER_ROUND) for timer in timers] for _ in range(ROUNDS)]
            cells += (f"{min(t) / CALLS_PER_ROUND * 1e6:.1f}" for t in zip(*rounds, strict=True))
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
