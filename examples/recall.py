"""Do stacked local layers remember as far as they reach? Trains tiny models to find out.

Each sequence states eight facts at random places, and asks for one of them at every position. A
layer that sees the fact can look it up. Local layers further away must have passed it along.

    python examples/recall.py [--steps 1000] [--seeds 3] [--plot recall.png]
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import sash

LAYOUTS = {"Full": "GGGGGG", "All local": "LLLLLL", "1:1": "LGLGLG", "5:1": "LLLLLG"}
LENGTH, WINDOW, WIDTH, HEADS = 128, 16, 64, 2
FACTS, VALUES, BATCH, BIN = 8, 16, 16, 8
REACH = len(LAYOUTS["All local"]) * (WINDOW - 1) + 1


class Model(nn.Module):
    """It needs no positions, since a fact is found by its key."""

    def __init__(self, layout: str) -> None:
        super().__init__()
        self.windows = [WINDOW if kind == "L" else None for kind in layout]
        # A position has three tokens: the key and the value that it states, and its question.
        self.embed = nn.EmbeddingBag(1 + FACTS + VALUES + FACTS, WIDTH, mode="sum", padding_idx=0)
        self.attention_in, self.attention_out, self.mlps = (nn.ModuleList() for _ in range(3))
        for _ in layout:
            self.attention_in.append(
                nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
            )
            self.attention_out.append(nn.Linear(WIDTH, WIDTH))
            self.mlps.append(
                nn.Sequential(
                    nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH)
                )
            )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VALUES))

    def forward(self, inputs: Tensor) -> Tensor:
        x = self.embed(inputs.flatten(0, 1)).view(len(inputs), LENGTH, WIDTH)
        layers = zip(self.windows, self.attention_in, self.attention_out, self.mlps, strict=True)
        for window, project, combine, mlp in layers:
            q, k, v = project(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
            x = x + combine(sash.attention(q, k, v, window).transpose(1, 2).flatten(2))
            x = x + mlp(x)
        return self.head(x)


def problems(count: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each position: its input, the answer, and how far back it was stated."""
    places = torch.rand(count, LENGTH).argsort(dim=1)[:, :FACTS]
    values, asked = torch.randint(VALUES, (count, FACTS)), torch.randint(FACTS, (count, LENGTH))
    keys = 1 + torch.arange(FACTS).expand_as(values)
    stated = [torch.zeros_like(asked).scatter(1, places, ids) for ids in (keys, 1 + FACTS + values)]
    inputs = torch.stack([*stated, 1 + FACTS + VALUES + asked], dim=2)
    return inputs, values.gather(1, asked), torch.arange(LENGTH) - places.gather(1, asked)


def recall_by_distance(layout: str, seed: int, steps: int) -> Tensor:
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    model = Model(layout)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, total_steps=steps)
    for _ in range(steps):
        inputs, answers, distances = problems(BATCH)
        known = distances >= 0
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs)[known], answers[known]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
    inputs, answers, distances = problems(2 * steps)
    with torch.no_grad():
        right = (model(inputs).argmax(dim=2) == answers).float()
    return torch.stack(
        [right[distances // BIN == index].mean() for index in range(LENGTH // BIN - 1)]
    )


def cache_bytes(layout: str) -> int:
    """In float32, at the end of a sequence."""
    return sum(WINDOW if kind == "L" else LENGTH for kind in layout) * 2 * WIDTH * 4


def draw(recalls: dict[str, Tensor], path: str) -> None:
    figure = Figure(figsize=(9, 3.8), dpi=110, layout="constrained")
    by_distance, by_size = figure.subplots(1, 2, width_ratios=[3, 1])
    for (name, recall), style in zip(recalls.items(), ("-", "-", "--", ":"), strict=True):
        middles = BIN * torch.arange(recall.shape[1]) + (BIN - 1) / 2
        by_distance.plot(middles, recall.mean(dim=0), style, label=name, linewidth=2)
        by_distance.fill_between(middles, recall.amin(dim=0), recall.amax(dim=0), alpha=0.2)
        by_size.bar(name, cache_bytes(LAYOUTS[name]) / 1000)
    for limit, name in ((WINDOW, "window"), (REACH, "receptive field")):
        by_distance.axvline(limit - 0.5, color="grey", linewidth=1)
        by_distance.text(limit, 0.01, f" {name}", color="grey")
    by_distance.axhline(1 / VALUES, color="grey", linestyle=":", label="Chance")
    by_distance.set(xlabel="Tokens since the fact was stated", ylabel="Recall", ylim=(0, 1.03))
    by_distance.legend(frameon=False, loc="center right")
    by_size.set(ylabel=f"Cache at {LENGTH} tokens, kB")
    by_size.tick_params(axis="x", labelrotation=45)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--plot", default="recall.png")
    options = parser.parse_args()
    print(f"Recall from each distance on: {' '.join(map(str, range(0, LENGTH - BIN, BIN)))}")
    runs, recalls = list(product(LAYOUTS, range(options.seeds))), dict[str, list[Tensor]]()
    with ProcessPoolExecutor(torch.get_num_threads(), get_context("spawn")) as pool:
        futures = [
            pool.submit(recall_by_distance, LAYOUTS[name], seed, options.steps)
            for name, seed in runs
        ]
        for (name, seed), future in zip(runs, futures, strict=True):
            recalls.setdefault(name, []).append(recall := future.result())
            print(f"{name:>9}, seed {seed}: {' '.join(f'{x:.2f}' for x in recall)}", flush=True)
    draw({name: torch.stack(by_seed) for name, by_seed in recalls.items()}, options.plot)


if __name__ == "__main__":
    main()
