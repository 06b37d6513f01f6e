"""A decoder of one's own: trained through sash.attention, and run on a RollingCache."""

import torch
from torch import Tensor, nn

import sash

TEXT = b"A sash window slides up and down in its frame. "
WINDOW, HEADS, WIDTH = 16, 4, 64


def rotate(x: Tensor, start: int) -> Tensor:
    """RoPE. Each key is rotated once, by its position in the whole sequence."""
    low, high = x.chunk(2, dim=-1)
    frequencies = torch.logspace(0, -2, low.shape[-1], dtype=torch.float64)
    angles = torch.arange(start, start + x.shape[2])[:, None] * frequencies
    cos, sin = angles.cos().float(), angles.sin().float()
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.project = nn.Embedding(256, WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.head = nn.Sequential(nn.Linear(WIDTH, 256), nn.GELU(), nn.Linear(256, 256))

    def forward(self, tokens: Tensor, cache: sash.RollingCache | None = None) -> Tensor:
        x, start = self.embed(tokens), cache.position if cache else 0
        q, k, v = self.project(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        q, k = rotate(q, start), rotate(k, start)
        attended = cache.attend(q, k, v) if cache else sash.attention(q, k, v, WINDOW)
        return self.head(x + attended.transpose(1, 2).flatten(2))


torch.manual_seed(0)
model, data = Decoder(), torch.tensor([list(TEXT * 4)])
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(100):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(data)[0, :-1], data[0, 1:]).backward()
    optimizer.step()

cache, tokens, written = sash.RollingCache(WINDOW), data[:, : len(TEXT)], bytearray()
with torch.no_grad():
    for _ in range(20 * len(TEXT)):
        tokens = model(tokens, cache)[:, -1:].argmax(dim=2)
        written.append(int(tokens))
assert written == TEXT * 20
print(f"{written[-len(TEXT) :].decode()}({cache.position} tokens in {cache.nbytes:,} bytes)")
