"""`mw.check`: the memory, collectives and kernels of a step, by the compiler."""
