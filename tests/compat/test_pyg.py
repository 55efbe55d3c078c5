"""PyTorch Geometric's layers on a sparse tensor, against the same layers on a list of edges."""

import copy

import pytest
import torch
import torch.nn.functional as F

import sparsa
from sparsa.compat import pyg


@pytest.fixture
def geometric():
    """Imported late, so that only the worker that runs these tests pays for it."""
    module = pytest.importorskip("torch_geometric")
    pyg.enable()
    return module


def graph(targets=23, sources=23, dtype=torch.float64):
    """Directed and weighted, with some self loops, and a node that nothing leads to."""
    stored = torch.rand(targets, sources) < 0.2
    stored[0, 0], stored[1] = True, False
    edges, weights = stored.nonzero().T, torch.rand(int(stored.sum()), dtype=dtype).add(0.5).requires_grad_()
    return sparsa.from_edge_index(edges, weights, stored.shape), edges.flip(0), weights


def make(geometric, name, inputs=5, **options):
    arguments = [torch.nn.Linear(inputs, 4)] if name == "GINConv" else [inputs, 4]
    layer = getattr(geometric.nn, name)(*arguments, **options).double()
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter)
    return layer


def assert_same(ours, stock, leaves):
    weights = torch.randn_like(stock)
    both = [(out, *torch.autograd.grad(out, leaves, weights, materialize_grads=True)) for out in (ours, stock)]
    torch.testing.assert_close(*both, rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("GCNConv", {}),
        ("GCNConv", {"improved": True, "bias": False, "aggr": "mean"}),
        ("GCNConv", {"add_self_loops": False}),
        ("GCNConv", {"normalize": False}),
        ("SAGEConv", {}),
        ("SAGEConv", {"aggr": "max", "normalize": True}),
        ("SAGEConv", {"project": True, "root_weight": False}),
        ("GINConv", {"train_eps": True}),
        ("GINConv", {"aggr": "min", "eps": 0.5}),
        ("GATConv", {"heads": 3, "residual": True}),
        ("GATConv", {"heads": 2, "concat": False, "add_self_loops": False, "negative_slope": 0.5}),
    ],
    ids=str,
)
def test_a_layer_equals_its_twin(geometric, name, options):
    layer, (adjacency, edges, weights) = make(geometric, name, **options), graph()
    x = torch.randn(23, 5, dtype=torch.float64, requires_grad=True)
    extra = [weights] * (name == "GCNConv")
    assert_same(layer(x, adjacency), layer(x, edges, *extra), [x, *extra, *layer.parameters()])
    torch.testing.assert_close(layer(x, edge_index=adjacency.mT.reblock(4).mT), layer(x, edges, *extra))


@pytest.mark.parametrize("has_targets", [True, False])
@pytest.mark.parametrize("name", ["SAGEConv", "GINConv", "GATConv"])
def test_bipartite_graphs(geometric, name, has_targets):
    layer, (adjacency, edges, _) = make(geometric, name, 5 if name == "GINConv" else (5, 5)), graph(11, 23)
    sources, targets = (torch.randn(count, 5, dtype=torch.float64, requires_grad=True) for count in (23, 11))
    x = sources, targets if has_targets else None
    assert_same(*(layer(x, one, size=(23, 11)) for one in (adjacency, edges)), [sources, targets, *layer.parameters()])


def test_attention_weights_are_returned_and_dropped(geometric):
    layer, (adjacency, edges, _) = make(geometric, "GATConv", heads=2, dropout=0.5).eval(), graph()
    x = torch.randn(23, 5, dtype=torch.float64) / 9
    ours, (looped, stock) = (layer(x, one, return_attention_weights=True)[1] for one in (adjacency, edges))
    torch.testing.assert_close(ours.to_dense()[:, looped[1], looped[0]], stock.T)
    ratios = layer.train()(x, adjacency, return_attention_weights=True)[1].values() / ours.values()
    assert ratios.unique().tolist() == [0, 2]


def assert_losses_follow(geometric, name, adjacency, steps):
    options = {"heads": 4} if name == "GAT" else {}
    stock = getattr(geometric.nn, name)(32, 16, 2, 7, **options)
    x = torch.randn(adjacency.shape[0], 32)
    labels, losses = (adjacency @ x)[:, :7].argmax(1), []
    for model, edges in ((copy.deepcopy(stock), adjacency), (stock, adjacency.indices().flip(0))):
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        for _ in range(steps):
            losses.append(F.cross_entropy(model(x, edges), labels))
            optimizer.zero_grad()
            losses[-1].backward()
            optimizer.step()
    ours, theirs = torch.stack(losses).view(2, steps)
    assert theirs[-1] < 0.9 * theirs[0]
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=0)


@pytest.mark.parametrize("name", ["GCN", "GAT"])
def test_two_layers_follow_their_twins(geometric, name):
    assert_losses_follow(geometric, name, sparsa.from_edge_index(graph(40, 40)[1], shape=(40, 40)), 15)


@pytest.mark.parametrize("name", ["GCN", "GAT"])
def test_two_layers_follow_their_twins_on_cora(data_dir, geometric, name):
    cora = sparsa.io.read(data_dir / "mtx" / "cora.mtx.gz")
    assert_losses_follow(geometric, name, cora.with_values(torch.ones(cora.nnz)), 50)


def test_a_batch_is_the_block_diagonal(geometric):
    pyg.enable()
    made = [graph(count, count) for count in (3, 3, 6)]
    graphs = [
        geometric.data.Data(torch.randn(len(a), 5, dtype=torch.float64), edges, adj_t=a.detach(), weights=weights)
        for a, edges, weights in made
    ]
    stored = geometric.data.InMemoryDataset()
    stored.data, stored.slices = stored.collate(graphs)
    (batch,) = geometric.loader.DataLoader(stored, batch_size=3)
    assert torch.equal(batch.adj_t.to_dense(), torch.block_diag(*(one.adj_t.to_dense() for one in graphs)))
    layer = make(geometric, "GCNConv")
    torch.testing.assert_close(layer(batch.x, batch.adj_t), layer(batch.x, batch.edge_index, batch.weights))
    for back, one in zip(batch.to_data_list(), graphs, strict=True):
        assert torch.equal(back.adj_t.to_dense(), one.adj_t.to_dense()) and torch.equal(back.x, one.x)
    assert batch.num_edges == batch.edge_index.shape[1]
    assert geometric.data.Data(batch.x, adj_t=batch.adj_t).num_edges == batch.adj_t.nnz > 0
    graphs[0].adj_t = graphs[0].adj_t.to_dense()
    with pytest.raises(TypeError, match=r"'adj_t' must be.*SparseCSRTensor', 'Tensor'"):
        geometric.data.Batch.from_data_list(graphs)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_stock_layer_still_scripts(geometric):
    layer, x, edges = make(geometric, "GINConv"), torch.randn(23, 5, dtype=torch.float64), graph()[1]
    torch.testing.assert_close(torch.jit.script(layer)(x, edges), layer(x, edges))


def test_bad_input(geometric):
    class Doubling(geometric.nn.SAGEConv):
        def message(self, x_j):
            return 2 * x_j

    (adjacency, _, weights), x = graph(), torch.randn(23, 5, dtype=torch.float64)
    gcn, gat = make(geometric, "GCNConv"), make(geometric, "GATConv")
    for error, message, call in [
        (ValueError, r"\(23, 23\) for features \(9, 5\)", lambda: gcn(x[:9], adjacency)),
        (ValueError, r"\(1, 23, 23\)", lambda: gcn(x, adjacency[None])),
        (ValueError, "with_values", lambda: gcn(x, adjacency, weights)),
        (ValueError, r"got \(23, 7\)", lambda: gat(x, adjacency, size=(23, 7))),
        (NotImplementedError, "edge_attr", lambda: gat(x, adjacency, weights)),
        (NotImplementedError, "aggr='median'", lambda: make(geometric, "SAGEConv", aggr="median")(x, adjacency)),
        (NotImplementedError, "flow=", lambda: make(geometric, "GCNConv", flow="target_to_source")(x, adjacency)),
        (NotImplementedError, "Doubling with its own message", lambda: Doubling(5, 4)(x, adjacency)),
        (NotImplementedError, "SimpleConv", lambda: geometric.nn.SimpleConv()(x[:2], sparsa.eye(2, dtype=torch.int64))),
    ]:
        with pytest.raises(error, match=message):
            call()
