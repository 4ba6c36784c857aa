"""What a plan is priced for: clusters from presets, from files, or probed on this machine."""
