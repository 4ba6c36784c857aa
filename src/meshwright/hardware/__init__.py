"""Clusters: presets, descriptions in files, and probes of the devices at hand."""
