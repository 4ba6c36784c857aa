"""Kernels for the operations that are recognised: tiles in plain JAX, cuDNN and Splash."""
