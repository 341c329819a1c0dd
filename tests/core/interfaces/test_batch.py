import copy
import pickle
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from alignrl import Batch, BatchField, Processes, Rollout, UserError

ONE = Processes()
DECLARED = (
    BatchField("observations", per="row", dtype=int, shape=(None,), padding=-1),
    BatchField("difficulty", per="row", shape=(2,)),
    BatchField("teacher", shape=(3,)),
)


def mask_of(lengths):
    return torch.arange(max(lengths, default=1)) < torch.tensor(lengths, dtype=torch.long)[:, None]


def batch_of(lengths, **fields):
    """Each real entry of a row holds that row's length."""
    mask, sizes = mask_of(lengths), torch.tensor(lengths, dtype=torch.long)[:, None]
    own = {
        "scores": (mask * sizes).float(),
        "observations": torch.where(mask_of([2 * length for length in lengths]), sizes, -1),
        "difficulty": sizes.float().repeat(1, 2),
        "teacher": (mask * sizes).float()[..., None].repeat(1, 1, 3),
    }
    return Batch(mask=mask, declared=DECLARED, **own | fields)


def contents(batch):
    return {name: values.tolist() for name, values in batch.tensors().items()}


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("score", torch.zeros(2, 3), "no field 'score'. Did you mean 'scores'?"),
        ("scores", torch.zeros(2), "'scores' has the shape [2]. It has an entry for each step, so it must be [2, 3]"),
        ("scores", torch.zeros(2, 3, 1), "'scores' has the shape [2, 3, 1]"),
        ("scores", torch.zeros(2, 3).long(), "'scores' must hold floating-point numbers"),
        ("scores", torch.zeros(2, 3, device="meta"), "'scores' is on meta, and the mask is on cpu"),
        ("scores", [[0.0] * 3] * 2, "'scores' must be a tensor"),
        ("group", torch.zeros(2), "'group' must hold integers"),
        ("finished", torch.ones(2, 3).bool(), "'finished' has the shape [2, 3]. It has an entry for each row"),
        ("actions", torch.zeros(2, 4), "must be [2, 3, ...]"),
        ("teacher", torch.zeros(2, 3, 4), "must be [2, 3, 3]"),
        ("mask", torch.ones(2, 3), "'mask' must"),
        ("mask", torch.tensor([[1, 1, 1], [1, 0, 1]]).bool(), "'mask' has a hole in row 1"),
        ("mask", torch.tensor([[0, 1, 1], [1, 0, 0]]).bool(), "'mask' has a hole in row 0"),
        ("mask", torch.tensor([[1, 1, 1], [0, 0, 0]]).bool(), "'mask' has no real step in row 1"),
        ("gamma", 1.5, "'gamma' must be a number from 0 to 1"),
    ],
)
def test_a_bad_field_is_refused_when_built_and_when_assigned(name, values, message):
    batch = batch_of([3, 1])
    before = contents(batch)
    with pytest.raises(UserError, match=re.escape(message)):
        Batch(declared=DECLARED, **{"mask": batch.mask, name: values})
    for target in (batch, batch[:2]):
        with pytest.raises(UserError, match=re.escape(message)):
            setattr(target, name, values)
    assert contents(batch) == before


def test_reading_an_absent_field_says_how_to_get_it():
    batch = batch_of([2])
    assert "values" not in batch and "scores" in batch
    for name, hint in [("values", "Need.CRITIC"), ("next_values", "Need.CRITIC"), ("reward", "'rewards'")]:
        with pytest.raises(AttributeError, match=hint):
            batch.tensor(name)


@pytest.mark.parametrize("name", ["scores", "lengths", "gamma", "teacher"])
def test_a_declaration_cannot_take_a_name_that_is_in_use(name):
    with pytest.raises(UserError, match=f"already has something named '{name}'"):
        batch_of([2]).declare(BatchField(name, per="row"))


def test_a_declaration_reaches_slices_and_copies_but_not_other_batches():
    batch = batch_of([1, 2])
    batch.declare(BatchField("baseline", per="row"), torch.tensor([5.0, 6.0]))
    for made in (batch[torch.tensor([0, 1])], batch.replace(), copy.deepcopy(batch), pickle.loads(pickle.dumps(batch))):
        made.baseline = made.baseline + 1
        assert made.baseline.tolist() == [6, 7]
    with pytest.raises(UserError, match="no field 'baseline'"):
        batch_of([1, 2]).baseline = torch.zeros(2)


def test_single_steps_repeat_a_row_field_even_if_it_is_as_wide_as_the_mask():
    steps = batch_of([2, 1], turn=torch.tensor([[0, 1], [0, 0]])).as_steps()
    assert steps.difficulty.tolist() == [[2, 2], [2, 2], [1, 1]]
    assert steps.teacher.tolist() == [[[2] * 3], [[2] * 3], [[1] * 3]]
    assert steps.turn.tolist() == [[0], [1], [0]]


@pytest.mark.parametrize("index", [0, torch.tensor(0), (slice(None), slice(1))])
def test_only_rows_can_be_indexed(index):
    with pytest.raises(UserError, match="indexed by rows"):
        batch_of([2, 1])[index]


@given(st.lists(st.lists(st.integers(1, 5), max_size=3), min_size=1, max_size=4))
def test_a_join_equals_the_batch_built_from_all_rows(pieces):
    joined = Batch.join([batch_of(lengths, group=torch.tensor(lengths).long()) for lengths in pieces])
    everything = [length for lengths in pieces for length in lengths]
    assert contents(joined) == contents(batch_of(everything, group=torch.tensor(everything).long()))


def test_batches_that_do_not_match_are_not_joined():
    batch = batch_of([2])
    prompts = [Batch(mask=batch.mask, observations=torch.zeros(1, width)) for width in (3, 4)]
    for batches, message in [
        ([batch, batch.replace(teacher=None)], "'teacher' cannot be joined: only some"),
        ([batch, batch.replace(gamma=0.5)], "'gamma' of 1.0 and 0.5"),
        (prompts, "'observations' cannot be joined.*declare its `padding`"),
        ([], "nothing to join"),
    ]:
        with pytest.raises(UserError, match=message):
            Batch.join(batches)


def test_what_a_rollout_carries_follows_its_rows():
    first = Rollout(
        batch_of([1, 2, 3], group=torch.tensor([0, 0, 1])),
        {"reward": 1.0, "finished": 1.0, "unscored": 1, "judge": None},
        {0: {"text": "a"}, 2: {"text": "c"}},
        ["late"],
        {0: 70, 1: 71},
        {"finished": 4},
    )
    second = Rollout(
        batch_of([4]),
        {"reward": 5.0, "finished": 0.0, "unscored": 2, "judge": 0.5},
        {0: {"text": "d"}},
        ["late", "odd"],
        {0: 72},
    )
    kept = first.select(first.batch.group == 1, ONE)
    joined = Rollout.join([kept, second], ONE)
    assert joined.batch.lengths.tolist() == [3, 4] and joined.groups(ONE) == [1, 2]
    assert joined.starts == {1: 71, 2: 72}
    assert joined.samples == {0: {"text": "c"}, 1: {"text": "d"}}
    assert joined.warnings == ["late", "odd"]
    assert joined.metrics == {"reward": (3 * 1 + 5) / 4, "finished": 4 / 5, "unscored": 3, "judge": 0.5}
    assert joined.dropped == (2, 1 + 2, 1 + 4)
    assert Rollout.join([joined, second], ONE).metrics == pytest.approx(
        Rollout.join([kept, second, second], ONE).metrics
    )


def test_a_selection_is_one_boolean_for_each_row():
    with pytest.raises(UserError, match="one boolean for each of the 2 rows"):
        Rollout(batch_of([1, 1])).select(torch.tensor([0, 1]), ONE)
