"""NCCL and RCCL in other processes: the library, its settings, its files and its RAS service."""
