"""Deployment files, and the program that builds and checks the image."""
