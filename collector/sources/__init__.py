"""Where learners and stages get trajectories: folders and live feeds."""
