"""The warm-up: its actions, and its one rule for stopping."""
