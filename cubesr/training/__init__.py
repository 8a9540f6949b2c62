"""Sensor simulation, samples and the training loop."""
