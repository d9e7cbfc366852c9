"""What the released kubexm stores on hosts, and the means to compare today's with it."""
