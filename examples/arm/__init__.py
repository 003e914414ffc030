"""A simulated arm with a camera: recorded through a kill, exported to LeRobot, and trained on."""
