"""Optax transformations: fused updates, master weights and loss scaling."""
