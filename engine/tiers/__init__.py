"""Lower tiers of the cache: host memory, disk, and Valkey or Redis."""
