"""Pipeline parallelism: cutting a graph into pieces, and placing state on stages."""
