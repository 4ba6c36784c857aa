"""Long contexts, mixtures of experts, contrastive batches and HSDP, by the GPU compiler."""
