"""Fused kernels: a plainly written Llama under Meshwright, against peers tuned by hand."""
