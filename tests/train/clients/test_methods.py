"""A user's own selection, local training and aggregation, and the built-in robust ones."""

import numpy as np
import pytest
import torch
import yaml

from gpucheck.model.errors import InputError
from gpucheck.train.clients import robust
from gpucheck.train.protocol import CHECKPOINT_FILE, WorkFailed
from tests.running import REPOSITORY
from tests.train.clients.training import train

HERE = "tests.train.clients.test_methods"
DIGITS = {"dialect": "pyramidfl", "num_clients": 20, "num_participants": 20, "rounds": 20}
DIGITS |= {"local_steps": 5}


def garbage(client):
    update = client.train()
    return torch.randn_like(update) if client.number % 5 == 0 else update


def faulty(client):
    update = client.train()
    return {2: update[:-1], 3: update * torch.nan, 4: None}.get(client.number, update)


def stranger(selection):
    return [0]


def nobody(selection):
    return []


def twice(selection):
    return [1, 1]


def keeps_a_list(selection):
    selection.state["rounds"] = [selection.round]
    return selection.clients


def keeps_a_tensor(aggregation):
    aggregation.state["step"] = aggregation.updates.mean(0)
    return aggregation.state["step"]


def keeps_a_huge_number(selection):
    selection.state["seed"] = 2**70
    return selection.clients


def keeps_numbers(selection):
    if selection.round == 1:
        selection.state.update(whole=3, real=2.5, flag=True, narrow=np.float32(1), row=np.ones(1))
    else:
        types = [type(selection.state[name]) for name in ("whole", "real", "flag", "narrow", "row")]
        assert types == [int, float, bool, float, np.ndarray]
    return selection.clients[: selection.state["whole"]]


def scalar(aggregation):
    return aggregation.updates.mean()


def test_a_fifth_of_garbage_ruins_the_mean_alone():
    clean = train(DIGITS).last["test_accuracy"]
    spoiled = {
        name: train(DIGITS | {"local_training": f"{HERE}:garbage", "aggregation": name}).last[
            "test_accuracy"
        ]
        for name in ("mean", "median", "Trimmed-Mean")
    }
    assert spoiled["mean"] < clean - 0.03 < min(spoiled["median"], spoiled["Trimmed-Mean"])


@pytest.mark.parametrize("count", [1, 2, 5, 10])
def test_the_robust_rules_agree_with_scipy(count):
    from scipy.stats import trim_mean

    updates = torch.randn(count, 7)
    given = type("Given", (), {"updates": updates, "settings": {"trim_share": 0.2}})
    assert robust.median(given).numpy() == pytest.approx(np.median(updates.numpy(), 0), abs=1e-6)
    assert robust.trimmed_mean(given).numpy() == pytest.approx(
        trim_mean(updates.numpy(), 0.2), abs=1e-6
    )


@pytest.mark.parametrize("aggregation", ["mean", "median"])
def test_a_bad_update_is_dropped_and_named(aggregation):
    result = train(
        DIGITS | {"local_training": f"{HERE}:faulty", "aggregation": aggregation, "rounds": 1}
    )
    assert (result.history[0].dropped, result.history[0].non_finite, result.reason) == (
        [2, 3, 4],
        1,
        None,
    )
    short, nothing = (event for event in result.events if isinstance(event, WorkFailed))
    assert (short.work, nothing.work) == ("client 2 of round 1", "client 4 of round 1")
    assert "has shape (9609,); expected a tensor of shape (9610,)" in short.error.message
    assert result.federation.server.weights.isfinite().all()


def test_the_example_learns_and_resumes_with_its_state(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY / "examples")
    job = yaml.safe_load((REPOSITORY / "examples/my_method.yml").read_text())["job_conf"]
    whole = train(job | {"rounds": 8, "sample_mode": "my_method.py:highest_loss"})
    assert whole.last["test_accuracy"] > 0.8
    assert not {*whole.history[0].clients} & {*whole.history[1].clients}
    resumed = train(job | {"rounds": 8}, train(job | {"rounds": 4}).files[CHECKPOINT_FILE])
    assert torch.equal(resumed.federation.server.weights, whole.federation.server.weights)


def test_numbers_in_the_state_have_the_same_types_after_resuming():
    job = DIGITS | {"sample_mode": f"{HERE}:keeps_numbers", "rounds": 2}
    resumed = train(job, train(job | {"rounds": 1}).files[CHECKPOINT_FILE])
    assert torch.equal(resumed.federation.server.weights, train(job).federation.server.weights)


@pytest.mark.parametrize(
    ("job", "error", "message"),
    [
        ({"aggregation": "medain"}, InputError, "did you mean median"),
        ({"aggregation": f"{HERE}:absent"}, InputError, "aggregation: .* no attribute 'absent'"),
        ({"local_training": f"{HERE}:HERE"}, InputError, "cannot be called"),
        ({"sample_mode": f"{HERE}:stranger"}, ValueError, "must return some of `clients`"),
        ({"sample_mode": f"{HERE}:nobody"}, ValueError, "must return some of `clients`"),
        ({"sample_mode": f"{HERE}:twice"}, ValueError, "each once"),
        ({"sample_mode": f"{HERE}:keeps_a_list"}, TypeError, r"a list in state\['rounds'\]"),
        ({"aggregation": f"{HERE}:keeps_a_tensor"}, TypeError, "a Tensor in state"),
        ({"sample_mode": f"{HERE}:keeps_a_huge_number"}, TypeError, "up to 64 bits"),
        ({"task": "nlp", "data_set": "digits"}, InputError, "task nlp takes text, blog"),
        ({"aggregation": f"{HERE}:scalar"}, ValueError, r"has shape \(\)"),
    ],
)
def test_a_mistake_is_named(job, error, message):
    with pytest.raises(error, match=message):
        train(DIGITS | job)
