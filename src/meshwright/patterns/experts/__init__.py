"""Recognising a mixture of experts, in each of the ways that people write one."""
