"""A plainly written Llama on one long row, on one device: under Meshwright, and under its peers.

On a GPU the model is larger, and all recompute each layer, as the peer by hand must.
"""

import numpy as np

from benchmarks.kernels import job as jobs


def build(member, machine, job, runner):
    step = _RUNNERS[runner](jobs.LLAMA_750M if machine.gpu else jobs.LONG, machine.gpu)
    return lambda batch: step()


def _meshwright(job, gpu):
    import meshwright as mw
    from benchmarks.contenders.ours import stepper
    from benchmarks.kernels import plain

    mw.initialize(None if gpu else 1)
    task = plain.task(job)
    step = stepper(task, {"remat": "full"} if gpu else {})
    return lambda: step(task.batch)


def _by_hand(job, gpu):
    import jax

    from benchmarks.kernels import by_hand

    init, program = by_hand.compiled(job, jax.devices()[:1])
    state, batch = init(), job.batch()

    def step():
        nonlocal state
        state, loss = jax.block_until_ready(program(state, batch))
        return float(loss)

    return step


def _transformers(job, gpu):
    import torch
    import transformers

    with torch.device("cuda" if gpu else "cpu"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**llama_settings(job)))
        _load(model.model, job, torch)
    if gpu:
        model.gradient_checkpointing_enable()
    return torch_step(model, job, gpu)


def llama_settings(job):
    return {
        "vocab_size": job.vocabulary,
        "hidden_size": job.width,
        "intermediate_size": job.mlp_width,
        "num_hidden_layers": job.layers,
        "num_attention_heads": job.heads,
        "num_key_value_heads": job.key_heads,
        "max_position_embeddings": job.tokens,
        "rms_norm_eps": jobs.NORM_EPSILON,
        "rope_parameters": {"rope_type": "default", "rope_theta": jobs.ROTARY_BASE},
        "tie_word_embeddings": job.tied_head,
        "use_cache": False,
    }


def torch_step(model, job, gpu):
    import torch

    device = "cuda" if gpu else "cpu"
    optimizer = torch.optim.AdamW(
        model.parameters(), jobs.LEARNING_RATE, weight_decay=jobs.WEIGHT_DECAY, fused=True
    )
    inputs, targets = (torch.from_numpy(np.int64(x)).to(device) for x in job.batch())

    def step():
        with torch.autocast(device, torch.bfloat16, enabled=job.dtype == "bfloat16"):
            loss = model(inputs, labels=targets, shift_labels=targets).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def _load(model, job, torch):
    draws = torch.tensor(jobs.DRAWS)

    def matrix(offset, shape):
        return lambda: draws[(offset + torch.arange(np.prod(shape))) % len(draws)].reshape(shape)

    weights = job.weights(matrix, lambda width: None)
    model.embed_tokens.weight.data.copy_(weights["table"]())
    for layer, own in zip(model.layers, weights["layers"], strict=True):
        for name in ("query", "key", "value", "out"):
            getattr(layer.self_attn, f"{name[0]}_proj").weight.data.copy_(own[name]().T)
        for name in ("gate", "up", "down"):
            getattr(layer.mlp, f"{name}_proj").weight.data.copy_(own[name]().T)


_RUNNERS = {"meshwright": _meshwright, "jax": _by_hand, "transformers": _transformers}
