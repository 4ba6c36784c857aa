"""Running a plan: an SPMD engine and a pipeline engine, behind one interface."""
