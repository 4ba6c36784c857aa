"""Pipeline parallelism, as in GPipe: cutting a graph into pieces, and placing state on stages."""
