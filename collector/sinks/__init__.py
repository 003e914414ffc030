"""Where trajectories go. `base` has the one interface."""
