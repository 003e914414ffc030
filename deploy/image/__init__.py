"""Builds the container image and checks it: `python -m deploy.image`."""
