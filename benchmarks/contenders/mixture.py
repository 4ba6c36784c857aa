"""A small Mixtral that is written densely, on one device: under Meshwright, and under its peers."""

import numpy as np

from benchmarks.kernels import job as jobs


def build(member, machine, job, runner):
    from benchmarks.scale import mixtral

    step = _RUNNERS[runner](mixtral, machine.gpu)
    return lambda batch: step()


def _meshwright(mixtral, gpu):
    import meshwright as mw
    from benchmarks.contenders.ours import stepper

    mw.initialize(None if gpu else 1)
    task = mixtral.task(mixtral.SMALL, mixtral.dense)
    step = stepper(task, {})
    return lambda: step(task.batch)


def _plain(mixtral, gpu):
    return mixtral.plain_step(mixtral.SMALL, mixtral.dense)


def _transformers(mixtral, gpu):
    import torch
    import transformers

    from benchmarks.contenders.long import llama_settings, torch_step

    job = mixtral.SMALL
    config = transformers.MixtralConfig(
        **llama_settings(job), num_local_experts=mixtral.EXPERTS, num_experts_per_tok=mixtral.TOP
    )
    model = transformers.MixtralForCausalLM(config)

    def matrix(offset, shape):
        values = jobs.DRAWS[(offset + np.arange(np.prod(shape))) % len(jobs.DRAWS)]
        return torch.from_numpy(values.reshape(shape))

    weights = mixtral.weights(job, matrix, lambda width: None)
    model.model.embed_tokens.weight.data.copy_(weights["table"])
    model.lm_head.weight.data.copy_(weights["head"])
    for layer, own in zip(model.model.layers, weights["layers"], strict=True):
        for name in ("query", "key", "value", "out"):
            getattr(layer.self_attn, f"{name[0]}_proj").weight.data.copy_(own[name].T)
        layer.mlp.gate.weight.data.copy_(own["router"].T)
        layer.mlp.experts.gate_up_proj.data.copy_(torch.cat([own["gate"], own["up"]], 2).mT)
        layer.mlp.experts.down_proj.data.copy_(own["down"].mT)
    return torch_step(model.to("cuda" if gpu else "cpu"), job, gpu)


_RUNNERS = {"meshwright": _meshwright, "jax": _plain, "transformers": _transformers}
