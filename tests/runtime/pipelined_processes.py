"""One process of a job that trains under several plans, and checks each against one device."""

import sys
from pathlib import Path

import jax
import optax

import meshwright as mw

sys.path.insert(0, str(Path(__file__).parents[1]))

PLANS = {
    2: [
        (False, {"stages": 2, "data": 2, "shard": "weights", "schedule": "zero-bubble"}),
        (True, {"stages": 4}),
        (False, {"stages": 2, "data": 2, "schedule": "zero-bubble-v"}),
        (False, {"stages": 2, "tensor": 2, "sequence_parallel": True}),
    ],
    4: [(True, {"stages": 2, "data": 2, "chunks": 2, "shard": "optimizer"})],
}

# The first has tokens and keys cross between the processes, and the second gradients alone.
MIXTURES = [
    ("dense", {"context": 4, "expert": 4, "microbatches": 2, "shard": "optimizer"}),
    ("ragged", {"data": 4, "shard_group": 2, "expert": 2, "shard": "weights", "regather": True}),
]


def main(processes):
    jax.config.update("jax_disable_most_optimizations", True)
    mw.initialize(cpu_devices=4 // processes)
    import expert_forms
    from expert_forms import mixture_task
    from oracle import assert_matches, close
    from toys import language_task, masked_mean, tokens

    clipped = optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(0.1, momentum=0.9))
    for scanned, pins in PLANS[processes]:
        task = language_task(optimizer=clipped, layers=3, scanned=scanned)
        trainer = assert_matches(task, [tokens(6, 1), tokens(6, 2)], microbatches=3, **pins)
    close(trainer.evaluate(tokens(6)).loss, masked_mean(trainer.model(), tokens(6))[0])
    for form, pins in MIXTURES if processes == 2 else ():
        task, batches = mixture_task(getattr(expert_forms, form), 6, skew=2.0, balanced=True)
        assert_matches(task, batches[:1], **pins)
    print(f"process {jax.process_index()} agrees")


if __name__ == "__main__":
    main(int(sys.argv[1]))
