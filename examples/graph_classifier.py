"""A GIN with GraphNorm learns to tell generated graphs apart, stock and converted.

    python -m examples.graph_classifier

Each graph is a ring of 25 to 200 coloured nodes with chords, and its class is how many chords join
nodes of one colour. All classes have the same sizes, degrees and colours, so only the edges tell.
"""

import copy
import time

import torch
from torch import nn
from torch.nn import functional as F

import anynorm
import examples.model_libraries  # noqa: F401 (it makes PyTorch Geometric importable)

# isort: split
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GINConv, GraphNorm, global_mean_pool

CLASSES, FEATURES, EPOCHS = 3, 8, 8


class GIN(nn.Module):
    def __init__(self, width=64, depth=4):
        super().__init__()

        def layer(inputs):
            return GINConv(
                nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width))
            )

        self.layers = nn.ModuleList(layer(width if index else FEATURES) for index in range(depth))
        self.norms = nn.ModuleList(GraphNorm(width) for _ in range(depth))
        self.head = nn.Linear(width, CLASSES)

    def forward(self, x, edges, batch, graphs):
        for layer, norm in zip(self.layers, self.norms, strict=True):
            x = norm(layer(x, edges), batch, graphs).relu()
        return self.head(global_mean_pool(x, batch, graphs))


def ring(nodes, label):
    """A share of the chords that grows with `label` join nodes of one colour."""
    colours, starts = torch.randint(FEATURES, (nodes,)), torch.arange(nodes)
    alike = torch.empty_like(starts)
    by_colour = colours.argsort()
    alike[by_colour] = by_colour.roll(1)
    ends = torch.where(torch.rand(nodes) < 0.5 * label, alike, torch.randperm(nodes))
    edges = torch.stack([starts.repeat(2), torch.cat([starts.roll(1), ends])])
    x = F.one_hot(colours, FEATURES).float()
    return Data(x, torch.cat([edges, edges.flip(0)], 1), y=torch.tensor([label]))


def logits(model, graphs):
    return model(graphs.x, graphs.edge_index, graphs.batch, graphs.num_graphs)


def train(model, batches):
    """The seconds that an epoch takes, after the first, which may compile kernels."""
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS * len(batches))
    ends = []
    for _ in range(EPOCHS):
        for graphs in batches:
            optimizer.zero_grad()
            F.cross_entropy(logits(model, graphs), graphs.y).backward()
            optimizer.step()
            schedule.step()
        ends.append(time.perf_counter())
    return (ends[-1] - ends[0]) / (EPOCHS - 1)


@torch.no_grad()
def accuracy(model, batches):
    hits = [logits(model.eval(), graphs).argmax(1) == graphs.y for graphs in batches]
    return float(torch.cat(hits).float().mean())


def main():
    torch.manual_seed(0)
    graphs = [ring(int(torch.randint(25, 201, ())), index % CLASSES) for index in range(1024)]
    training, held_out = (list(DataLoader(part, 8)) for part in (graphs[:640], graphs[640:]))
    stock = GIN()
    models = {"stock": stock, "converted": anynorm.convert(copy.deepcopy(stock))}
    found = {}
    for name, model in models.items():
        seconds = train(model, training)
        found[name] = accuracy(model, held_out)
        print(f"{name}: {found[name]:.1%} of the held-out graphs, {seconds:.2f} s an epoch")
    print(anynorm.report(models["converted"]))
    assert found["converted"] > max(0.9, found["stock"] - 0.02)


if __name__ == "__main__":
    main()
