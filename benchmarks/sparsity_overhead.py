"""Times what it costs DSV to learn its predictors and to check itself against exact attention.

It times the dense and the sparse stage on random inputs, with that work and without it.

    PYTHONPATH=build/lib/dsv/python python -m benchmarks.sparsity_overhead
"""

import argparse
import json
import time

import torch

from dsv.attention import SparseAttention, Sparsity

# Each stage's number of steps covers whole periods of predictor learning and head measurement.
CYCLE_STEPS = {"dense": 10, "sparse": 64}


def measure(stage: str, arguments: argparse.Namespace) -> dict[str, float]:
    device, blocks, tokens = arguments.device, arguments.blocks, arguments.tokens
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    shape = (4, 1, tokens, arguments.heads, arguments.head_dim)
    *inputs, gradient = torch.randn(shape, device=device, dtype=dtype).transpose(2, 3)
    query, key, value = (rows.requires_grad_() for rows in inputs)
    dense_steps = 0 if stage == "sparse" else 10**6
    attention = SparseAttention(
        blocks=blocks,
        heads=arguments.heads,
        head_dim=arguments.head_dim,
        max_tokens=tokens,
        steps=0,
        sparsity=Sparsity(
            density=arguments.density,
            dense_above=1,
            min_dense_steps=dense_steps,
            max_dense_steps=dense_steps,
        ),
    )

    def milliseconds(steps: int, *, observed: bool) -> float:
        """Returns the mean time for one block in one step."""
        attention.train(observed)
        start = time.perf_counter()
        for _ in range(steps):
            for block in range(blocks):
                output = attention(query, key, value, (1, 1, tokens), block, in_token_order=True)
                torch.autograd.grad(output, inputs, gradient)
            if observed:
                attention.step()
        output.sum().item()  # This waits for the device.
        return float(1e3 * (time.perf_counter() - start) / (steps * blocks))

    milliseconds(1, observed=True)
    observed, plain = (milliseconds(CYCLE_STEPS[stage], observed=flag) for flag in (True, False))
    return {"attention_ms": plain, "observing_ms": observed - plain}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument("--blocks", type=int, default=8)
    parser.add_argument("--heads", type=int, default=12)
    parser.add_argument("--head-dim", type=int, default=128)
    parser.add_argument("--density", type=float, default=0.1)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    arguments = parser.parse_args()
    torch.manual_seed(0)

    device = torch.cuda.get_device_name() if arguments.device == "cuda" else "CPU"
    stages = {stage: measure(stage, arguments) for stage in CYCLE_STEPS}
    print(json.dumps({"device": device, "tokens": arguments.tokens, **stages}, indent=2))


if __name__ == "__main__":
    main()
