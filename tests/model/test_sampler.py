"""The sampler and log-probabilities, against plain torch."""

import numpy as np
import pytest
import torch

from kvlens.engine.sampling import NO_EDITS
from kvlens.model.ops.interface import MAX_TOP_LOGPROBS, NO_TOKEN, SCORE, Draw
from support.devices import OP_DEVICES, shared_ops
from support.ops import placed, variation

GREEDY = Draw(0.0, 0, 1.0, 0.0, 0, 0, 0, NO_EDITS)
RANDOM = GREEDY._replace(temperature=1.0)
CHANCES = torch.tensor([0.05, 0.3, 0.02, 0.15, 0.4, 0.08])


@pytest.fixture(params=OP_DEVICES)
def ops(request):
    return shared_ops(request.param, "float32")  # logits are float32 in any model


@pytest.fixture
def draws(ops):
    """How many samples stand for a distribution."""
    return 200 if ops.identity.startswith("interpreter") else 4000


def sample(ops, logits, draws):
    return ops.sample(placed(ops, logits.expand(len(draws), -1)), draws).tolist()


def varied(draw, count, field="position"):
    return [draw._replace(**{field: value}) for value in range(count)]


def check_distribution(tokens, chances):
    chances = (chances / chances.sum()).numpy()
    seen, expected = np.bincount(tokens, minlength=len(chances)), chances * len(tokens)
    assert (np.abs(seen - expected) <= 4.5 * np.sqrt(expected * (1 - chances))).all()


@pytest.mark.parametrize("field", [variation("seed"), variation("choice"), "position"])
def test_draws_follow_the_probabilities(ops, draws, field):
    check_distribution(sample(ops, CHANCES.log(), varied(RANDOM, draws, field)), CHANCES)


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        variation({"temperature": 0.5}, range(6)),
        variation({"top_k": 3}, [1, 3, 4]),
        variation({"top_k": 600}, range(6)),
        variation({"top_p": 0.69}, [1, 4]),
        variation({"top_p": 0.71}, [1, 3, 4]),
        variation({"top_p": 0.0}, [4]),
        variation({"min_p": 0.19}, [1, 3, 4, 5]),
        ({"top_k": 3, "top_p": 0.8}, [1, 4]),  # top_p is a share of what top_k left
        ({"temperature": 2.0, "min_p": 0.5}, [1, 3, 4]),
        variation({"temperature": 1e-20}, [4]),
    ],
    ids=str,
)
def test_settings_narrow_the_draw(ops, draws, settings, kept):
    draw = RANDOM._replace(**settings)
    chances = torch.zeros(6)
    chances[list(kept)] = (CHANCES.log() / draw.temperature).softmax(0)[list(kept)]
    tokens = sample(ops, CHANCES.log(), varied(draw, draws))
    assert set(kept) >= set(tokens) >= {token for token in kept if chances[token] * draws > 8}
    check_distribution(tokens, chances)


@pytest.mark.parametrize("size", [77, 9001])
def test_ties_go_to_the_lowest_ids(ops, size):
    logits = torch.full((size,), -30.0)
    tied = [3, size // 2, size - 2, size - 1]
    logits[tied] = 2.0
    assert sample(ops, logits, [GREEDY]) == [3]
    for narrow in ({"top_k": 2}, {"top_p": 0.45}):
        assert set(sample(ops, logits, varied(RANDOM._replace(**narrow), 12))) == set(tied[:2])


@pytest.mark.parametrize(
    ("spread", "top_k", "top_p"),
    [
        (1.0, 40, 1.0),
        variation(1.0, 40, 0.5),
        variation(1.0, 5000, 1.0),
        (6.0, 0, 0.9),
        variation(0.5, 0, 0.9),
        variation(0.0, 7, 1.0),
    ],
)
def test_a_cut_draws_as_if_the_rest_were_banned(ops, spread, top_k, top_p):
    logits = torch.randn(9001, generator=torch.Generator().manual_seed(0)) * spread
    logits[[7, 7 + 4096, 7 + 8192]] = logits.max()  # a GPU keeps one peak for these three
    order = logits.argsort(descending=True, stable=True)[: top_k or None]
    chances = logits[order].double().softmax(0)
    kept = order[chances.cumsum(0) - chances < top_p]
    banned = torch.full_like(logits, -torch.inf).index_copy(0, kept, logits[kept])
    tokens = sample(ops, logits, varied(RANDOM._replace(top_k=top_k, top_p=top_p), 8))
    assert tokens == sample(ops, banned, varied(RANDOM, 8))
    assert len(set(tokens)) > 1


def test_a_row_is_drawn_as_if_alone(ops):
    logits = torch.randn(6, 9001, generator=torch.Generator().manual_seed(0))
    settings = [{}, {"top_k": 40}, {"top_p": 0.5}, {"min_p": 0.1}, {"temperature": 0.0}]
    draws = [RANDOM._replace(seed=-(2**63) + 5, **fields) for fields in settings]
    draws.append(GREEDY._replace(edits=np.array([[4000, 1.0, 50.0]])))
    alone = [sample(ops, row, [draw])[0] for row, draw in zip(logits, draws, strict=True)]
    assert sample(ops, logits, draws) == alone
    assert alone[4:] == [logits[4].argmax(), 4000]


@pytest.mark.parametrize(
    ("logits", "edits", "token"),
    [
        ([4.0, 3.0, -1.0], [[0, 2.0, 0.0]], 1),
        ([-1.0, -1.5, -3.0], [[0, 2.0, 0.0]], 1),
        ([4.0, 3.0, -1.0], [[2, 2.0, 6.5]], 2),
        ([4.0, 3.0, -1.0], [[2, 2.0, 5.5]], 0),
        ([4.0, 3.0, -1.0], [[2, 1.0, 1.0], [0, 1.0, -np.inf]], 1),
        ([4.0, 3.0, -1.0], [[1, 1e-300, 0.0]], 1),
    ],
)
def test_edits(ops, logits, edits, token):
    rows = placed(ops, torch.tensor([logits]))
    assert ops.sample(rows, [GREEDY._replace(edits=np.array(edits))]).tolist() == [token]
    assert rows.tolist() == [logits]


def test_a_row_with_no_finite_logit_has_no_token(ops):
    logits = torch.tensor([[np.nan] * 3, [0.0, 9.0, -np.inf], [-np.inf] * 3])
    for draw in (GREEDY, RANDOM, RANDOM._replace(top_k=2, top_p=0.5)):
        assert sample(ops, logits, [draw] * 3) == [NO_TOKEN, 1, NO_TOKEN]


@pytest.mark.parametrize("size", [77, 9001])
def test_scores(ops, size):
    generator = torch.Generator().manual_seed(0)
    logits = (torch.randn(4, size, generator=generator) * 12).round() / 4  # with many ties
    tokens = [0, 5, size - 1, int(logits[3].argmax())]
    words = ops.score(placed(ops, logits), ops.device.upload(torch.tensor(tokens)))
    scores = words.cpu().numpy().view(SCORE)[:, 0]
    for score, row, token in zip(scores, logits.double().log_softmax(1), tokens, strict=True):
        order = row.argsort(descending=True, stable=True).tolist()
        top = order[:MAX_TOP_LOGPROBS]
        assert (score["rank"], score["top_ids"].tolist()) == (order.index(token) + 1, top)
        assert score["logprob"] == pytest.approx(row[token].item(), abs=1e-5)
        assert score["top_logprobs"] == pytest.approx(row[top].numpy(), abs=1e-5)
