"""Recognising attention and a linear cross-entropy in a graph, by their structure alone."""
