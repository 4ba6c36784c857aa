"""Any mix of context, experts, shard groups, two passes and stages equals one device."""

import numpy as np
import pytest
from expert_forms import FORMS, by_slots_of_the_batch, mixture_task
from oracle import assert_matches, close

# Each is (data, context, tensor, stages).
DEGREES = [(2, 2, 2, 1), (2, 2, 1, 2), (1, 4, 1, 2), (2, 3, 1, 1), (4, 2, 1, 1), (2, 1, 2, 2)]


@pytest.mark.parametrize("seed", range(4))
def test_any_split_equals_one_device(seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    form, (data, context, tensor, stages) = pick(*FORMS), DEGREES[seed % len(DEGREES)]
    group = pick(*(n for n in range(2, 9) if data * context % n == 0))
    shard = pick("none", "optimizer", "weights", "weights")
    model = {"skew": pick(0.0, 3.0), "scanned": pick(False, True), "balanced": pick(False, True)}
    task, batches = mixture_task(form, pick(3, 4, 8), pick(5, 8), layers=stages, **model)
    trainer = assert_matches(
        task,
        batches,
        data=data,
        context=context,
        tensor=tensor,
        stages=stages,
        shard_group=group,
        expert=pick(*(n for n in (1, 2, 2, 4) if group % n == 0)),
        shard=shard,
        regather=shard == "weights" and pick(False, True, True),
        remat=pick("none", "selective", "full"),
        microbatches=1 if form is by_slots_of_the_batch else pick(1, 2, 3),
        schedule=pick("1f1b", "zero-bubble", "zero-bubble-v") if stages > 1 else None,
        sequence_parallel=tensor > 1 and pick(False, True),
        fuse=pick(True, True, True, False),
    )
    if seed % 4 == 0:
        close(trainer.evaluate(batches[0]).loss, task.loss(trainer.model(), batches[0]))
