"""Automatic donation: what a train step could update in place, and what it may."""
