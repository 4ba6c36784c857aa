"""Expert parallelism: experts shared out over devices, and tokens that travel to them."""
