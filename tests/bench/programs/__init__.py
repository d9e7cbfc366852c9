"""What is timed. Each runs as a process of its own, and knows nothing of the lab."""
