"""Operating system and driver services: atomic writes, locks, caches, threads, child processes and GPU discovery."""
