"""Files on disks and in object stores: addressing them, reading through faults, and leases."""
