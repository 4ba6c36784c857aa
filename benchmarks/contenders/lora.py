"""A step of `meshwright train SmolLM2-135M-Instruct --lora 16`, and of transformers with PEFT."""

import numpy as np

from benchmarks.kernels import job as jobs

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK, ROWS, RATE = 16, 8, 2e-4
# The conversations of each row. The assistant speaks in the second half of each.
LENGTHS = (100, 90, 66)


def build(member, machine, job, runner):
    ids = np.random.default_rng(0).integers(49152, size=(ROWS, sum(LENGTHS) + 1), dtype=np.int32)
    row = {
        "segments": np.repeat(np.arange(len(LENGTHS), dtype=np.int32) + 1, LENGTHS),
        "mask": np.concatenate([np.arange(n) >= n // 2 for n in LENGTHS]),
    }
    packed = {name: np.tile(x, (ROWS, 1)) for name, x in row.items()}
    step = _RUNNERS[runner](packed | {"inputs": ids[:, :-1], "targets": ids[:, 1:]}, machine)
    return lambda batch: step()


def _first_factor(width):
    return np.resize(jobs.DRAWS, (width, RANK)).astype("float32")


def _meshwright(batch, machine):
    import optax

    import meshwright as mw
    from meshwright.models.presets import chat_loss

    mw.initialize(None if machine.gpu else 1)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(RATE, weight_decay=0))
    whole = mw.Task(
        lambda: mw.models.load(NAME), chat_loss, optimizer, batch, compute_dtype=machine.dtype
    )
    trainer = mw.Trainer(mw.lora(whole, RANK))
    firsts = {path: x for path, x in trainer.variables.items() if path.endswith("_lora_a")}
    trainer.assign({path: _first_factor(len(x)) for path, x in firsts.items()})
    return lambda: float(trainer.step(batch).loss)


def _transformers(batch, machine):
    import peft
    import torch
    import transformers

    device = "cuda" if machine.gpu else "cpu"
    base = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=machine.dtype)
    config = peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear")
    model = peft.get_peft_model(base, config).to(device).train()
    trained = {name: x for name, x in model.named_parameters() if x.requires_grad}
    for name, x in trained.items():
        if "lora_A" in name:
            x.data.copy_(torch.from_numpy(_first_factor(x.shape[1]).T))
    optimizer = torch.optim.AdamW(trained.values(), RATE, weight_decay=0, fused=True)
    # transformers finds a row's conversations by the positions that restart.
    positions = np.tile(np.concatenate([np.arange(n) for n in LENGTHS]), (ROWS, 1))
    arrays = batch["inputs"], np.where(batch["mask"], batch["targets"], -100), positions
    inputs, labels, positions = (torch.from_numpy(np.int64(x)).to(device) for x in arrays)

    def step():
        given = {"labels": labels, "shift_labels": labels, "position_ids": positions}
        loss = model(inputs, use_cache=False, **given).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained.values(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


_RUNNERS = {"meshwright": _meshwright, "transformers": _transformers}
