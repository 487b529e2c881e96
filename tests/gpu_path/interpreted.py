"""Run with TRITON_INTERPRET=1, under which the grouped kernels compute real values on the CPU."""

import torch

from trainmaster_trainer.models import grouped_kernels

if __name__ == "__main__":
    torch.manual_seed(0)
    # Idle experts at both ends and between, whole tiles, several tiles, and sizes that are no multiple of anything.
    for counts, inputs, outputs in (([0, 64, 0, 131, 1, 0], 70, 150), ([5], 8, 4), ([3, 0, 200], 130, 8)):
        ends = torch.tensor(counts).cumsum(0).int()
        rows, others = (torch.randn(sum(counts), width).half() for width in (inputs, outputs))
        parts = list(zip(rows.float().split(counts), others.float().split(counts), strict=True))
        stored = torch.randn(len(counts), outputs, inputs).half().mT
        for weights in (stored, stored.contiguous()):
            expected = torch.cat([own @ matrix.float() for (own, _), matrix in zip(parts, weights, strict=True)])
            torch.testing.assert_close(
                grouped_kernels.product(rows, weights, ends), expected.half(), atol=1e-3, rtol=2e-3
            )
        expected = torch.stack([left.t() @ right for left, right in parts])
        torch.testing.assert_close(
            grouped_kernels.outer_product(rows, others, ends), expected.half(), atol=1e-3, rtol=2e-3
        )
