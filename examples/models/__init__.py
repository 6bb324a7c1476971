"""Ordinary flax models. Nothing in them knows about jaxopt_fuse."""
