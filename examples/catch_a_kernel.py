"""Shows the oracle catching a bug in a bfloat16 kernel that `allclose` accepts."""

import refflow as torch
from refflow import oracle


def reference(q, k, v):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v)


def tiled_attention(q, k, v, masks_padding):
    """Pads the keys to whole tiles of 128. The bug lets the padding share in the softmax."""
    length, padding = len(k), (0, 0, 0, -len(k) % 128)
    k, v = (torch.nn.functional.pad(x.float(), padding) for x in (k, v))
    scores = q.float() @ k.T / q.shape[1] ** 0.5
    # Only the last tile of queries takes the path that has the bug.
    scores[: None if masks_padding else -128, length:] = -torch.inf
    return (scores.softmax(1).bfloat16().float() @ v).bfloat16()


torch.manual_seed(0)
q, k, v = (torch.randn(length, 128).bfloat16() for length in (512, 2000, 2000))
expected = oracle.prepare(reference, q, k, v)

print("A bfloat16 attention kernel forgets to mask the padding keys in its last tile of queries.")
wrong = tiled_attention(q, k, v, masks_padding=False)
is_close = torch.allclose(wrong, reference(q, k, v), atol=1e-2, rtol=1e-2)
print(f"\nallclose(atol=1e-2, rtol=1e-2) says: {is_close}")
try:
    expected.assert_matches(wrong)
except AssertionError as error:
    print(f"\nThe oracle says, with no tolerance to set:\n  {error}")
else:
    raise SystemExit("The oracle has missed the bug.")

used = expected.assert_matches(tiled_attention(q, k, v, masks_padding=True))
print(f"\nThe corrected kernel passes, and uses {used:.0%} of its bound.")
